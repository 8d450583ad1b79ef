"""Which columns hold the texts and the label: by the user's flags, by their names, or by what is in them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from engines.errors import UsageError
from finetune.inputs.labels.numbers import is_number
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.rows import (
    Notices,
    Row,
    column_key,
    fields_beside_paths,
    last_step,
    listed,
    nested_paths,
    role_of_column,
    root_of,
)
from finetune.inputs.which_job import other_job_advice

SAMPLE_ROWS = 200

_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1_string", "#2_string"),
)
# A standard name decides. A likely one decides only if it is the only one.
_STANDARD_TEXTS = ("text", "sentence")
_LIKELY_TEXTS = (
    *("content", "body", "document", "review", "comment", "message", "tweet", "utterance", "question", "query"),
    *("title", "subject", "headline", "description", "abstract", "input", "comment_text", "review_text"),
)
_STANDARD_LABELS = ("label", "labels", "gold_label")
_LIKELY_LABELS = (
    *("target", "class", "category", "categories", "intent", "sentiment", "topic", "tag", "tags", "emotion"),
    *("score", "rating", "stars", "is_duplicate", "quality"),
)
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|uuid|guid)|unnamed:_\d+|_index_level_\d+_|#|no\.?")
_CODE = re.compile(r"[\w.:-]+", re.ASCII)
_MIN_CODES = 5
_PATHS_SHOWN = 12
_COLUMNS_SHOWN = 12


class Columns(NamedTuple):
    """`texts` has one entry, or two for a pair, each a list of columns to join. Unlabelled data has no `labels`."""

    texts: tuple[tuple[str, ...], ...]
    labels: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [*(name for joined in self.texts for name in joined), *self.labels]

    def __str__(self) -> str:
        texts = " and ".join(" + ".join(f'"{name}"' for name in joined) for joined in self.texts)
        labels = f", labels from {_quoted(self.labels)}" if self.labels else ""
        return f"{'the pair' if len(self.texts) == 2 else 'text'} from {texts}{labels}"


def known_columns(options: ClassifyDataOptions, trained: Columns | None = None) -> list[str]:
    """The names by which a header can be recognised."""
    named = [part for name in options.text_columns for part in (name, *re.split("[+,]", name))]
    usual = [
        *(name for pair in _PAIRS for name in pair),
        *_STANDARD_TEXTS,
        *_LIKELY_TEXTS,
        *_STANDARD_LABELS,
        *_LIKELY_LABELS,
    ]
    return [*named, *options.label_column, *usual, *(trained.names if trained else ())]


def with_trained_columns(
    trained: Columns | None, sample: Sequence[Row], options: ClassifyDataOptions
) -> ClassifyDataOptions:
    """The flags, with the columns that a model was trained on where none are named and the data has them."""
    if trained is None or options.task is not None:
        return options
    present = {name for row in sample for name in row.fields}
    if not options.text_columns and all(present.issuperset(joined) for joined in trained.texts):
        options = replace(options, text_columns=tuple("+".join(joined) for joined in trained.texts))
    if not options.label_column and present.issuperset(trained.labels):
        options = replace(options, label_column=trained.labels)
    return options


def choose_texts(sample: Sequence[Row], options: ClassifyDataOptions, source: str) -> tuple[tuple[str, ...], ...]:
    """The text columns of rows to predict on, which may have labels already."""
    table = _Sample(sample, source)
    labels = [name for name in table.columns if name in (*_STANDARD_LABELS, *_LIKELY_LABELS)]
    return _named_texts(table, options.text_columns) or _texts_by_name(table, ()) or _texts_by_content(table, labels)


def choose_columns(
    sample: Sequence[Row], options: ClassifyDataOptions, source: str, like: Columns | None = None
) -> Columns:
    """`like` is the training data's choice. Another split follows it where it can, and may then be unlabelled."""
    table = _Sample(sample, source)
    if like is not None and all(name in table.columns for joined in like.texts for name in joined):
        if all(name in table.columns for name in like.labels):
            return like
        return like._replace(labels=() if options.label_column else _label_by_name(table, like.texts))
    if options.task is not None and not options.text_columns:
        return _task_columns(table, options, needs_label=like is None)

    texts = _named_texts(table, options.text_columns)
    labels = tuple(table.find(name, "--label_column") for name in options.label_column)
    labels = labels or _label_by_name(table, texts)
    texts = texts or _texts_by_name(table, labels)
    labels = labels or _label_by_content(table, texts)
    texts = texts or _texts_by_content(table, labels)
    if both := [name for joined in texts for name in joined if name in labels]:
        raise UsageError(f'"{both[0]}" is named by both --text_columns and --label_column.')
    if like is not None and len(texts) != len(like.texts):
        raise UsageError(f"{source} gives {Columns(texts, labels)}, but the training data gives {like}.")
    table.refuse_other_job(Columns(texts, labels))
    return Columns(texts, labels)


class _Sample:
    """The values in each column of a split's first rows, without the empty ones."""

    def __init__(self, rows: Sequence[Row], source: str) -> None:
        self.source = source
        self.other_job = other_job_advice(rows, ["classify"])
        self.columns: dict[str, list[Any]] = {}
        self.paths = [path for row in rows[:1] for path in nested_paths(row.as_written)]
        for row in rows:
            for name, value in row.fields.items():
                values = self.columns.setdefault(name, [])
                if value is not None and str(value).strip():
                    values.append(value)

    def find(self, name: str, flag: str) -> str:
        key = f"column_{name}" if name.isdecimal() and name not in self.columns else column_key(name)
        if key not in self.columns:
            close = difflib.get_close_matches(key, [*self.columns, *self.paths], n=1)
            advice = f'Did you mean "{close[0]}"?' if close else f"Its columns are {self._contents()}."
            raise UsageError(f'{flag}: {self.source} has no column "{name}". {advice}')
        return key

    def unused(self, taken: Sequence[str]) -> list[str]:
        """The columns that could still matter: not taken, not empty, and not the rows' own numbers or ids."""
        filled = [name for name, values in self.columns.items() if values]
        return [
            name
            for name in filled
            if name not in taken
            and not (_IDENTIFIER.fullmatch(name) and not self.repeats(name))
            and not (name == "column_1" and len(filled) > 2 and self.is_numeric(name) and not self.repeats(name))
            and not (name.startswith("column_") and len(filled) > 2 and self._holds_ids(name))
        ]

    def is_numeric(self, name: str) -> bool:
        values = self.columns[name]
        return 2 * sum(is_number(str(value).strip()) for value in values) > len(values)

    def is_text(self, name: str) -> bool:
        return all(isinstance(value, str) for value in self.columns[name]) and not self.is_numeric(name)

    def repeats(self, name: str) -> bool:
        values = self.columns[name]
        return 4 * len(set(map(str, values))) <= 3 * len(values)

    def refuse(self, what: str, flag: str, candidates: Sequence[str] = ()) -> NoReturn:
        among = f"it could be {_quoted(candidates, ' or ')}" if candidates else f"its columns are {self._contents()}"
        raise UsageError(
            f"cannot tell which column of {self.source} holds the {what}: {among}. Pass {flag}.{self.other_job}"
        )

    def refuse_other_job(self, columns: Columns) -> None:
        """Another job's rows may have columns that pass for a text and a label, though no row can be read so."""
        for name in columns.names if self.other_job else ():
            values = self.columns[name]
            if name in columns.labels:
                what, is_unfit = "labels", all(map(_is_nested, values))
            else:
                what, is_unfit = "texts", all(isinstance(value, list | dict) for value in values)
            if any(values) and is_unfit:
                raise UsageError(f'{self.source}: "{name}" does not hold a classifier\'s {what}.{self.other_job}')

    def _contents(self) -> str:
        nested = f", with the nested fields {_quoted(self.paths[:_PATHS_SHOWN])}" if self.paths else ""
        return _quoted(self.columns) + nested

    def _holds_ids(self, name: str) -> bool:
        """Codes that never repeat, each as long as the others or with a digit in it, beside a column of prose."""
        values = self.columns[name]
        if len(values) < _MIN_CODES or not self.is_text(name) or len(set(values)) < len(values):
            return False
        are_alike = len(set(map(len, values))) == 1 or all(re.search("[0-9]", value) for value in values)
        has_prose = any(not _CODE.fullmatch(str(other[0])) for other in self.columns.values() if other)
        return are_alike and has_prose and all(map(_CODE.fullmatch, values))


def _is_nested(value: Any) -> bool:
    """Whether it is neither a label nor a list of them, or is an empty list."""
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(v, list | dict) for v in value))


def _task_columns(table: _Sample, options: ClassifyDataOptions, needs_label: bool) -> Columns:
    assert options.task is not None
    named = [table.find(name, "--label_column") for name in options.label_column]
    matches = [layout for layout in options.task.layouts if all(name in table.columns for name in layout[:-1])]
    labels = named or [layout[-1] for layout in matches if layout[-1] in table.columns]
    if not matches or (needs_label and not labels):
        raise UsageError(
            f"{table.source} does not look like {options.task.folder}: its columns are {_quoted(table.columns)}, "
            f"and not {_quoted(options.task.layouts[-1])}. Check --task_name."
        )
    return Columns(tuple((name,) for name in matches[0][:-1]), tuple(labels[:1]))


def _named_texts(table: _Sample, names: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    def parts(name: str, separator: str) -> list[str]:
        return [name] if column_key(name) in table.columns else name.split(separator)

    entries = [entry for name in names for entry in parts(name, ",")]
    texts = tuple(tuple(table.find(part, "--text_columns") for part in parts(entry, "+")) for entry in entries)
    return texts if len(texts) <= 2 else (tuple(name for joined in texts for name in joined),)


def _label_by_name(table: _Sample, texts: Sequence[Sequence[str]]) -> tuple[str, ...]:
    free = [name for name in table.columns if not any(name in joined for joined in texts)]
    found = [name for name in free if name in _STANDARD_LABELS] or [name for name in free if name in _LIKELY_LABELS]
    if len(found) > 1:
        table.refuse("labels", "--label_column", found)
    return tuple(found)


def _texts_by_name(table: _Sample, labels: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    free = [name for name in table.columns if name not in labels]
    for first, second in _PAIRS:
        if first in free and second in free:
            return (first,), (second,)
    found = [name for name in free if name in _STANDARD_TEXTS] or [name for name in free if name in _LIKELY_TEXTS]
    if len(found) > 1:
        table.refuse("text", f"--text_columns with one, two for a pair, or {'+'.join(found)} to join them", found)
    return tuple((name,) for name in found)


def _label_by_content(table: _Sample, texts: Sequence[Sequence[str]]) -> tuple[str, ...]:
    free = table.unused([name for joined in texts for name in joined])
    if texts and len(free) == 1:
        return (free[0],)
    found = [name for name in free if not table.is_text(name) or table.repeats(name)]
    if len(free) == 2 and not texts and len(found) != 1:
        # In a few rows nothing need repeat, but a label is still much shorter than its text.
        length = {name: max(len(str(value)) for value in table.columns[name]) for name in free}
        found = [name for name in free if 2 * length[name] <= max(length.values())]
    if len(found) != 1 or len(free) < 2:
        table.refuse("labels", "--label_column", found if len(found) > 1 else ())
    return (found[0],)


def _texts_by_content(table: _Sample, labels: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    free = table.unused(labels)
    found = [name for name in free if table.is_text(name) and (len(free) == 1 or not table.repeats(name))]
    # Two unnamed texts and a label are the usual form of sentence pairs. Named columns could be anything.
    is_pair = len(found) == len(free) == 2 and all(name.startswith("column_") for name in found)
    if len(found) != 1 and not is_pair:
        table.refuse("text", "--text_columns", found)
    if halves := [pair for pair in _PAIRS if found[0] in pair]:
        raise UsageError(
            f"{table.source} has only half of the pair {_quoted(halves[0], ' and ')}. "
            f"Add the other column, or pass --text_columns {found[0]}."
        )
    return tuple((name,) for name in found)


def _quoted(names: Any, separator: str = ", ") -> str:
    return separator.join(f'"{name}"' for name in names)


def warning_of_unused(rows: Iterable[Row], used: Sequence[str], notices: Notices) -> Iterator[Row]:
    """Yield the rows, and warn of unused columns that seem meant to affect training. In JSON, any row may add one."""
    seen = {key for name in used for key in (name, root_of(name))}
    for row in rows:
        nested = fields_beside_paths(row, used) if row.paths else {}
        if not seen.issuperset(row.fields) or not seen.issuperset(nested):
            roles = {key: role_of_column(key) for key in row.fields if key not in seen}
            roles |= {path: role_of_column(last_step(path)) for path in nested if path not in seen}
            seen.update(roles)
            if named := [f'"{key}" ({role}?)' for key, role in roles.items() if role]:
                notices.warning(
                    f"{row.place.source}: not using {listed(named, _COLUMNS_SHOWN)}. Every row counts, with the same "
                    "weight. Remove any rows that should not, and name the labels with --label_column."
                )
        yield row
