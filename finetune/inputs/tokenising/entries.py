"""A split as a stream of records in file order, with its bad rows in their places."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from engines.errors import UsageError
from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.records import BadRow, WrongShape
from finetune.inputs.chat.report import Findings, Notice, RowNotice, Unread, quoted, unread
from finetune.inputs.chat.spellings import is_empty, meaning_of
from finetune.inputs.readers import Split
from finetune.inputs.rows import (
    Notices,
    Place,
    Row,
    RowErrors,
    fields_beside_paths,
    last_step,
    nested_paths,
    role_of_column,
    root_of,
)
from finetune.inputs.which_job import other_job_advice

R = TypeVar("R", covariant=True)
"""A job's type of record."""

# A file's shape is that of most of its first rows, so that a bad first row is reported as bad.
ROWS_FOR_SHAPE = 20


class Shape(Protocol[R]):
    @property
    def name(self) -> str: ...

    @property
    def required(self) -> tuple[str, ...]:
        """The columns by which the shape is recognised."""

    @property
    def optional(self) -> tuple[str, ...]:
        """The columns that are also read, where a row has them."""

    def read(self, fields: Fields, findings: Findings) -> Sequence[R]:
        """A record for each example in the row, which is nearly always one. Adds to `findings`, or raises BadRow."""


class Entry(NamedTuple, Generic[R]):
    place: Place | str
    record: R | BadRow
    findings: Collection[Notice | Unread] = ()


class _QueuedRowErrors(RowErrors):
    """Holds the reader's errors until the stream reaches them: reading runs ahead of the rest of the work."""

    def __init__(self, skip_bad_rows: bool, notices: Notices | None) -> None:
        super().__init__(skip_bad_rows, notices)
        self.queue: deque[Entry[Any]] = deque()

    def add(self, place: Place | str, cause: str, *, field: str | None = None, is_blank: bool = False) -> None:
        super().add(place, cause, field=field, is_blank=is_blank)
        self.queue.append(Entry(place, BadRow(f'"{field}" {cause}' if field else cause)))


class Entries(ABC, Generic[R]):
    """Iterate once. `shape_names` then lists the shapes that were met. Of several that fit, the earliest is meant."""

    jobs: tuple[str, ...] = ()
    """The jobs whose data this reads, or `_unknown_shape` explains. An error names the job of any other data."""

    def __init__(
        self, split: Split, shapes: Sequence[Shape[R]], *, skip_bad_rows: bool, notices: Notices | None = None
    ) -> None:
        self.shape_names: list[str] = []
        self._split = split
        self._shapes = shapes
        self._errors = _QueuedRowErrors(skip_bad_rows, notices)
        self._described: set[str] = set()

    def __iter__(self) -> Iterator[Entry[R]]:
        for _, in_file in itertools.groupby(self._rows(), key=_source):
            head = list(itertools.islice(in_file, ROWS_FOR_SHAPE))
            items = itertools.chain(head, in_file)  # noqa: B031 (the rest of the group, not a second pass)
            yield from self._in_file([item for item in head if isinstance(item, Row)], items)

    @abstractmethod
    def _unknown_shape(self, columns: list[str]) -> str:
        """Completes the sentence "The columns ...", and says what to do."""

    def _is_read(self, shape: Shape[R], column: str, value: Any) -> bool:
        """Whether a cell has an effect."""
        return column in shape.required or column in shape.optional

    def _in_file(self, head: list[Row], items: Iterator[Row | Entry[R]]) -> Iterator[Entry[R]]:
        """One file's entries. `head` holds the first rows of `items`."""
        shape = self._shape_of(head) if head else None
        for item in items:
            if isinstance(item, Row):
                shape = shape or self._shape_of([item])
                yield from self._entries(item, shape)
            else:
                yield item

    def _entries(self, row: Row, shape: Shape[R]) -> Iterator[Entry[R]]:
        fields = present_fields(row)
        suspect = {
            name: value
            for name, value in fields.items()
            if may_affect_training(name) and not self._is_read(shape, name, value)
        }
        findings: Findings = set(unread(RowNotice.UNREAD_COLUMN, suspect))
        if row.paths:
            findings.update(unread(RowNotice.UNREAD_NESTED_FIELD, _meaningful_beside_paths(row, shape)))
        try:
            records = shape.read(fields, findings)
        except WrongShape as error:
            raise UsageError(f"{row.place}: {error}") from None
        except BadRow as error:
            yield Entry(row.place, error)
            return
        for record in records:
            yield Entry(row.place, record, findings)

    def _rows(self) -> Iterator[Row | Entry[R]]:
        known = {column for shape in self._shapes for column in (*shape.required, *shape.optional)}
        queue = self._errors.queue
        for row in self._split.rows(self._errors, known_columns=known):
            while queue:
                yield queue.popleft()
            self._errors.add_good(row.place)
            yield row
        yield from queue

    def _shape_of(self, rows: list[Row]) -> Shape[R]:
        source, columns = rows[0].place.source, list(dict.fromkeys(name for row in rows for name in row.fields))
        filled = ([name for name, value in row.fields.items() if value is not None] for row in rows)
        votes = Counter(shape for names in filled if (shape := recognise(self._shapes, names)))
        shape = max(votes, key=votes.__getitem__) if votes else recognise(self._shapes, columns)
        if shape is None:
            message = self._unrecognised(source, columns, nested_paths(rows[0].fields))
            raise UsageError(message + other_job_advice(rows, self.jobs))

        used = [name for name in columns if any(self._is_read(shape, name, row.fields.get(name)) for row in rows)]
        unused = [name for name in columns if name not in used and name not in map(root_of, used)]
        beside = (field for row in rows for field in fields_beside_paths(row, used).items())
        unused += dict.fromkeys(path for path, value in beside if not is_empty(value))
        description = f"{shape.name}, from {quoted(used)}" + (f" (not used: {quoted(unused)})" if unused else "")
        if description not in self._described:
            self._described.add(description)
            self._errors.notices.info(f"{source}: the shape is {description}.")
        if shape.name not in self.shape_names:
            self.shape_names.append(shape.name)
        return shape

    def _unrecognised(self, source: str, columns: list[str], paths: list[str]) -> str:
        nested = f" A flag can also name a nested field: {quoted(paths)}." if paths else ""
        # What every shape needs was named by a flag.
        needed = [name for name in self._shapes[0].required if all(name in shape.required for shape in self._shapes)]
        if missing := [name for name in needed if name not in columns]:
            return f"{source} has no column {quoted(missing)}. Its columns are {quoted(columns)}.{nested}"
        return f"{source}: the columns {quoted(columns)} {self._unknown_shape(columns)}{nested}"


def recognise(shapes: Sequence[Shape[R]], columns: Collection[str]) -> Shape[R] | None:
    return next((shape for shape in shapes if all(column in columns for column in shape.required)), None)


def present_fields(row: Row) -> dict[str, Any]:
    """The row's fields, without the values that only stand for missing ones."""
    # Arrow gives each object in a column the keys of all the others, as nulls: one tool's arguments to another.
    fields = _without_nulls(row.fields) if row.place.unit == "row" else row.fields
    # pandas writes NaN for a missing value of any type.
    return {name: value for name, value in fields.items() if value == value}


def _source(item: Row | Entry[Any]) -> str:
    return item.place if isinstance(item.place, str) else item.place.source


def _meaningful_beside_paths(row: Row, shape: Shape[Any]) -> dict[str, Any]:
    """The nested fields that would have been read, or warned of, had they been columns."""
    return {
        path: value
        for path, value in fields_beside_paths(row, shape.required).items()
        if last_step(path) in shape.optional or may_affect_training(last_step(path))
    }


@functools.lru_cache(maxsize=1024)
def may_affect_training(column: str) -> bool:
    """Whether the name suggests that ignoring the column could train tokens that were meant to be masked."""
    return meaning_of("mask", column) is not None or role_of_column(column) in ("a mask", "a weight", "a label")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(item) for item in value]
    return value
