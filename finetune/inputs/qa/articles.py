"""SQuAD's nested JSON as a row for each question."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.values import read_list, shown
from finetune.inputs.readers import Split
from finetune.inputs.rows import Place, Row, RowErrors, column_key

_LEVELS = {"paragraphs": "paragraph", "qas": "question"}


@dataclass(frozen=True)
class QuestionSplit:
    """A `Split` in which each question of an article or a paragraph is a row, with the fields of what it is in.

    Any other row is given as it is.
    """

    split: Split

    @property
    def name(self) -> str:
        return self.split.name

    @property
    def files(self) -> tuple[Path, ...]:
        return self.split.files

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.split.identity

    def rows(self, errors: RowErrors, *, known_columns: Iterable[str] = (), plain_text: bool = True) -> Iterator[Row]:
        for row in self.split.rows(errors, known_columns=[*known_columns, *_LEVELS], plain_text=plain_text):
            yield from _flattened(row, errors)

    def class_names(self) -> Mapping[str, Sequence[str]]:
        return {}


def _flattened(row: Row, errors: RowErrors) -> Iterator[Row]:
    level = next((key for key in _LEVELS if row.fields.get(key) is not None), None)
    if level is None or "question" in row.fields:
        yield row
        return
    try:
        items = read_list(row.fields[level], f'"{level}"')
    except BadRow as error:
        errors.add(row.place, str(error))
        return
    outer = {key: value for key, value in row.fields.items() if key != level}
    for number, item in enumerate(items, 1):
        place = Place(row.place.source, number, f"{row.place.unit} {row.place.number}, {_LEVELS[level]}")
        if isinstance(item, dict):
            spellings = {column_key(str(name)): str(name) for name in item}
            fields = outer | {column_key(str(name)): value for name, value in item.items()}
            yield from _flattened(Row(fields, place, spellings={**(row.spellings or {}), **spellings}), errors)
        else:
            errors.add(place, f'each item of "{level}" must be an object, not {shown(item)}')
