"""Recognising the columns of question answering data, and reading a row of them."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.masks import as_switch
from finetune.inputs.chat.records import BadRow, Span
from finetune.inputs.chat.report import Findings, Notice
from finetune.inputs.chat.spellings import is_empty
from finetune.inputs.chat.values import parsed, read_text, shown
from finetune.inputs.qa.articles import QuestionSplit
from finetune.inputs.qa.options import QaDataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import column_key
from finetune.inputs.tokenising.entries import Entries, recognise

COLUMN_ADVICE = "Name the columns with --question_column, --context_column and --answer_column."

_QUESTIONS = ("question", "query")
_CONTEXTS = ("context", "passage", "paragraph")
_ANSWERS = ("answers", "answer", "answer_text")
_START, _IS_IMPOSSIBLE = "answer_start", "is_impossible"


class AnswerNotice(Notice):
    AMBIGUOUS = (
        "the answer has no offset and occurs more than once in the context, so the first occurrence is trained",
        f'To choose another, give its "{_START}".',
    )


class QuestionRecord(NamedTuple):
    question: str
    context: str
    references: tuple[str, ...] = ()
    """All the correct answers."""
    span: Span | None = None
    """The characters of the first, which is the one that is trained."""
    id: str = ""


@dataclass(frozen=True)
class QuestionShape:
    """With no column of `answers`, the rows are to be answered."""

    question: str
    context: str
    answers: str | None = None

    @property
    def name(self) -> str:
        return "/".join(self.required)

    @property
    def required(self) -> tuple[str, ...]:
        return self.question, self.context, *([self.answers] if self.answers else [])

    @property
    def optional(self) -> tuple[str, ...]:
        return (_start_column(self.answers), _IS_IMPOSSIBLE, "id") if self.answers else ()

    def read(self, fields: Fields, findings: Findings) -> list[QuestionRecord]:
        question, context = (_filled_text(fields, column) for column in (self.question, self.context))
        answers = _read_answers(fields, self.answers, context) if self.answers else []
        span = _locate(*answers[0], context, findings) if answers else None
        references, name = tuple(text for text, _ in answers), fields.get("id")
        return [QuestionRecord(question.lstrip(), context, references, span, "" if name is None else str(name))]


class QuestionEntries(Entries[QuestionRecord]):
    jobs = ("qa",)

    def __init__(self, split: Split, options: QaDataOptions) -> None:
        shapes = candidate_shapes(options, labelled=True)
        super().__init__(QuestionSplit(split), shapes, skip_bad_rows=options.skip_bad_rows)
        self._unlabelled = candidate_shapes(options, labelled=False)

    def _unknown_shape(self, columns: list[str]) -> str:
        if recognise(self._unlabelled, columns):
            return "have no answers. Name their column with --answer_column, or have `finetune predict` write some."
        return f"are not question, context and answers, nor SQuAD's articles. {COLUMN_ADVICE}"


def candidate_shapes(options: QaDataOptions, *, labelled: bool) -> list[QuestionShape]:
    def names(given: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
        return (column_key(given),) if given else usual

    texts = itertools.product(names(options.question_column, _QUESTIONS), names(options.context_column, _CONTEXTS))
    answers = names(options.answer_column, _ANSWERS) if labelled else (None,)
    return [QuestionShape(question, context, column) for question, context in texts for column in answers]


def _start_column(answers: str) -> str:
    """A table that was flattened has "answers.text" and "answers.answer_start"."""
    return f"{answers.removesuffix('text')}{_START}" if answers.endswith(".text") else _START


def _filled_text(fields: Fields, column: str) -> str:
    if not (text := read_text(fields.get(column), f'"{column}"')).strip():
        raise BadRow(f'"{column}" is empty.')
    return text


def _read_answers(fields: Fields, column: str, context: str) -> list[tuple[str, int | None]]:
    """Each answer's text, and its offset if that is given."""
    value, mark = fields.get(column), fields.get(_IS_IMPOSSIBLE)
    is_impossible = None if is_empty(mark) else as_switch(mark)
    if is_impossible is None and not is_empty(mark):
        raise BadRow(f'"{_IS_IMPOSSIBLE}" must be true or false, not {shown(mark)}.')
    if value is None and not is_impossible:
        raise BadRow(f'"{column}" is missing. For a question with no answer, write "" or [].')
    # A table's cell may spell a list or an object. But an answer such as "[12]" is only a piece of its context.
    if isinstance(value, str) and (value.strip() == "[]" or value not in context):
        value = parsed(value)
    pairs = [] if value is None else _texts_and_starts(value, parsed(fields.get(_start_column(column))), column)
    texts = ((read_text(text, f'an answer in "{column}"'), start) for text, start in pairs)
    answers = [(text, _read_start(start)) for text, start in texts if text.strip()]
    if is_impossible is not None and is_impossible == bool(answers):
        has = "an answer" if answers else "no answer"
        raise BadRow(f'"{_IS_IMPOSSIBLE}" is {shown(is_impossible)}, but "{column}" has {has}.')
    return answers


def _texts_and_starts(value: Any, starts: Any, column: str) -> list[tuple[Any, Any]]:
    """From one text, a list of texts or of objects, or an object of lists as the Hub has it."""
    if isinstance(value, dict):
        own = {column_key(str(key)): item for key, item in value.items()}
        if own and "text" not in own:
            raise BadRow(f'"{column}" must have "text" and "{_START}", not {shown(value)}.')
        value, starts = own.get("text", []), own.get(_START, own.get("start"))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [pair for item in value for pair in _texts_and_starts(item, None, column)]
    texts = value if isinstance(value, list) else [value]
    if is_empty(starts):
        return [(text, None) for text in texts]
    starts = starts if isinstance(starts, list) else [starts]
    if texts and len(starts) != len(texts):
        raise BadRow(f'"{column}" has {len(texts)} of "text", but {len(starts)} of "{_START}".')
    return list(zip(texts, starts, strict=False))


def _read_start(value: Any) -> int | None:
    """Some datasets write -1 for an offset that they do not know."""
    if is_empty(value) or value != value:
        return None
    try:
        # pandas writes a column of whole numbers as floats if one is missing.
        start = float(str(value))
    except ValueError:
        start = math.nan
    if not start.is_integer() or start < -1:
        raise BadRow(f'"{_START}" must be the number of characters before the answer, not {shown(value)}.')
    return None if start == -1 else int(start)


def _locate(text: str, start: int | None, context: str, findings: Findings) -> Span:
    """The answer's characters in the context, without any space around it."""
    answer = text.strip()
    if start is None:
        if (first := context.find(answer)) >= 0:
            if context.find(answer, first + 1) >= 0:
                findings.add(AnswerNotice.AMBIGUOUS)
            return first, first + len(answer)
        raise BadRow(f"the answer {shown(answer)} is not in the context.")
    for first in (start + text.index(answer), start, _without_carriage_returns(start, context)):
        if context[first : first + len(answer)] == answer:
            return first, first + len(answer)
    places = (found.start() for found in re.finditer(re.escape(answer), context))
    nearest = min(places, key=lambda place: abs(place - start), default=None)
    where = "It is not in the context at all" if nearest is None else f"It is at {nearest}"
    there = shown(context[start : start + len(text)])
    raise BadRow(
        f'the answer {shown(text)} is not at its "{_START}" of {start}, where the context has {there}. {where}.'
    )


def _without_carriage_returns(start: int, context: str) -> int:
    """A table's cell is read with LF for CRLF, while its offsets may count both characters."""
    return len(context.replace("\n", "\r\n")[:start].replace("\r\n", "\n"))
