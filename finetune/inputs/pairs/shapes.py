"""Recognising the shape of preference data from its columns, and reading a row of that shape."""

import math
from dataclasses import dataclass
from typing import Any

from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.masks import as_switch
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings
from finetune.inputs.chat.spellings import ANSWER_PAIRS, COLUMNS, PAIRS, is_empty
from finetune.inputs.chat.values import read_text, shown
from finetune.inputs.pairs.options import Form, PairDataOptions
from finetune.inputs.pairs.records import Answers
from finetune.inputs.pairs.sides import BESIDE_ANSWERS, SideReader
from finetune.inputs.readers import Split
from finetune.inputs.rows import column_key
from finetune.inputs.tokenising.entries import Entries, Shape

# UltraFeedback has "messages" beside "prompt", as a copy of the chosen chat.
_PROMPTS = ("prompt", "instruction", "question", "query", *COLUMNS["messages"], "input")
_COMPLETED = [*((None, column) for column in COLUMNS["messages"]), *PAIRS]
"""The columns of a prompt and of one answer. A chat holds both."""

_PAIR_ADVICE = "Name the columns with --chosen_column and --rejected_column, and any prompt's with --prompt_column."
_KTO_ADVICE = "Name the columns with --prompt_column, --completion_column and --label_column."


@dataclass(frozen=True)
class PairShape:
    reader: SideReader
    prompt: str | None
    chosen: str
    rejected: str
    margin: str | None
    needs_margin: bool

    @property
    def name(self) -> str:
        answers = f"{self.chosen}/{self.rejected}"
        return f"{self.prompt}/{answers}" if self.prompt else f"{answers} with an implicit prompt"

    @property
    def required(self) -> tuple[str, ...]:
        return _named(self.prompt, self.chosen, self.rejected, self.margin if self.needs_margin else None)

    @property
    def optional(self) -> tuple[str, ...]:
        return _named(*(() if self.prompt else _PROMPTS), *BESIDE_ANSWERS, self.margin)

    def read(self, fields: Fields, findings: Findings) -> list[Answers]:
        answers = self.chosen, self.rejected
        # In a file whose prompts are mostly implicit, a row may still have one of its own.
        own = (column for column in _PROMPTS if column not in answers and not is_empty(fields.get(column)))
        sides = self.reader.read(fields, self.prompt or next(own, None), answers, findings)
        return [Answers(sides, margin=_read_margin(fields.get(self.margin), self.margin) if self.margin else None)]


@dataclass(frozen=True)
class LabelledShape:
    """KTO's: one answer, and whether it is desirable. With no prompt, the answer is the last message of a chat."""

    reader: SideReader
    prompt: str | None
    completion: str
    label: str

    @property
    def name(self) -> str:
        return "/".join(self.required)

    @property
    def required(self) -> tuple[str, ...]:
        return _named(self.prompt, self.completion, self.label)

    @property
    def optional(self) -> tuple[str, ...]:
        return BESIDE_ANSWERS

    def read(self, fields: Fields, findings: Findings) -> list[Answers]:
        if is_empty(value := fields.get(self.label)):
            raise BadRow(f'"{self.label}" is missing.')
        if (label := as_switch(value)) is None:
            raise BadRow(f'"{self.label}" must be true or false, or 1 or 0, not {shown(value)}.')
        return [Answers(self.reader.read(fields, self.prompt, (self.completion,), findings), label=label)]


class PairEntries(Entries[Answers]):
    jobs = ("dpo", "reward", "clm")

    def __init__(self, split: Split, options: PairDataOptions, form: Form, reader: SideReader) -> None:
        super().__init__(split, _candidate_shapes(options, form, reader), skip_bad_rows=options.skip_bad_rows)
        self._form = form

    def _unknown_shape(self, columns: list[str]) -> str:
        advice = column_advice(self._form)
        if not any(set(columns).issuperset(_named(*names)) for names in _COMPLETED):
            labelled = " or prompt/completion/label" if self._form == "unpaired" else ""
            return f"are not a known shape, such as prompt/chosen/rejected{labelled}. {advice}"
        if self._form != "unpaired" and any(column in columns for column in COLUMNS["kto_label"]):
            return f"hold labelled answers, not pairs. They are for `finetune dpo --loss_type kto`. {advice}"
        if rejected := [column for column in columns if "rejected" in column]:
            return f'have "{rejected[0]}", but no column with the chosen answer alone. Add one. {_PAIR_ADVICE}'
        missing = "label" if self._form == "unpaired" else "rejected answer"
        return f"hold one answer in a row, with no {missing}. Such data is for `finetune clm`. {advice}"


def column_advice(form: Form) -> str:
    return _KTO_ADVICE if form == "unpaired" else _PAIR_ADVICE


def completed_columns(prompt_column: str | None, completion_column: str | None) -> list[tuple[str | None, str]]:
    """The columns in which a prompt and one answer may stand, given the flags that name them."""
    prompt = column_key(prompt_column) if prompt_column else None
    if completion_column:
        return [(name, column_key(completion_column)) for name in ([prompt] if prompt else [*_PROMPTS, None])]
    if prompt:
        return [(prompt, completion) for completion in dict.fromkeys(name for _, name in PAIRS)]
    return _COMPLETED


def pair_columns(
    prompt_column: str | None, chosen_column: str | None, rejected_column: str | None
) -> list[tuple[str | None, str, str]]:
    """The columns in which a prompt and two answers may stand, given the flags that name them."""
    prompts = [column_key(prompt_column)] if prompt_column else [*_PROMPTS, None]
    pairs: tuple[tuple[str, str], ...] = ANSWER_PAIRS
    if chosen_column and rejected_column:
        pairs = ((column_key(chosen_column), column_key(rejected_column)),)
    return [(prompt, *answers) for answers in pairs for prompt in prompts if prompt not in answers]


def _candidate_shapes(options: PairDataOptions, form: Form, reader: SideReader) -> list[Shape[Answers]]:
    shapes: list[Shape[Answers]] = []
    if not options.completion_column and not options.label_column:
        margin = column_key(options.margin_column or "margin") if form == "texts" else None
        shapes += [
            PairShape(reader, *columns, margin, needs_margin=bool(options.margin_column))
            for columns in pair_columns(options.prompt_column, options.chosen_column, options.rejected_column)
        ]
    if form == "unpaired" and not options.chosen_column:
        labels = [column_key(options.label_column)] if options.label_column else COLUMNS["kto_label"]
        shapes += [
            LabelledShape(reader, prompt, completion, label)
            for prompt, completion in completed_columns(options.prompt_column, options.completion_column)
            for label in labels
            if prompt != completion
        ]
    return shapes


def _named(*columns: str | None) -> tuple[str, ...]:
    return tuple(filter(None, columns))


def _read_margin(value: Any, column: str) -> float | None:
    if is_empty(value):
        return None
    try:
        margin = float(read_text(value, f'"{column}"'))
    except (BadRow, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(f'"{column}" must be a number such as 1.5, not {shown(value)}.')
    return margin
