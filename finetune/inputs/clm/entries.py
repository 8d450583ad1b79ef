"""A split as a stream of records in file order, with its bad rows in their places."""

import functools
import itertools
import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow, Document, Pretokenised, Record, WrongShape
from finetune.inputs.chat.report import Findings, RowNotice, Unread, quoted, unread
from finetune.inputs.chat.spellings import is_empty, meaning_of
from finetune.inputs.clm.shapes import Shape, is_read, is_rejected, recognise
from finetune.inputs.readers import Split
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.inputs.rows import (
    Place,
    Row,
    RowErrors,
    fields_beside_paths,
    last_step,
    nested_paths,
    role_of_column,
    root_of,
)

logger = logging.getLogger(__name__)

# A file's shape is that of most of its first rows, so that a bad first row is reported as bad.
_ROWS_FOR_SHAPE = 20
_PIECE_CHARACTERS = 100_000
# Text further than this from a boundary between pieces has no effect on the tokens at the boundary.
_CONTEXT_CHARACTERS = 1_000
_END_OF_WORD = re.compile(r"(?<=\w)\s")

COLUMN_ADVICE = (
    "Name the columns to train on with --text_column, with --messages_column, or with --prompt_column and "
    "--completion_column."
)


class Entry(NamedTuple):
    place: Place | str
    record: Record | BadRow
    findings: Collection[RowNotice | Unread] = ()


class _QueuedRowErrors(RowErrors):
    """Holds the reader's errors until the stream reaches them: reading runs ahead of the rest of the work."""

    def __init__(self, skip_bad_rows: bool) -> None:
        super().__init__(skip_bad_rows)
        self.queue: deque[Entry] = deque()

    def add(self, place: Place | str, cause: str, *, field: str | None = None, is_blank: bool = False) -> None:
        super().add(place, cause, field=field, is_blank=is_blank)
        self.queue.append(Entry(place, BadRow(f'"{field}" {cause}' if field else cause)))


class Entries:
    """Iterate once. `shape_names` then lists the shapes that were met."""

    def __init__(self, split: Split, shapes: list[Shape], *, skip_bad_rows: bool) -> None:
        self.shape_names: list[str] = []
        self._split = split
        self._shapes = shapes
        self._errors = _QueuedRowErrors(skip_bad_rows)
        self._described: set[str] = set()

    def __iter__(self) -> Iterator[Entry]:
        for _, in_file in itertools.groupby(self._rows(), key=_source):
            head = list(itertools.islice(in_file, _ROWS_FOR_SHAPE))
            items = itertools.chain(head, in_file)  # noqa: B031 (the rest of the group, not a second pass)
            shape = self._shape_of([item for item in head if isinstance(item, Row)])
            if any(isinstance(item, Row) and item.continues for item in head):
                yield from _pieces(items)
                continue
            for item in items:
                if isinstance(item, Entry):
                    yield item
                else:
                    shape = shape or self._shape_of([item])
                    yield from _entries(item, shape)

    def _rows(self) -> Iterator[Row | Entry]:
        known = {column for shape in self._shapes for column in (*shape.required, *shape.optional)}
        queue = self._errors.queue
        for row in self._split.rows(self._errors, known_columns=known):
            while queue:
                yield queue.popleft()
            self._errors.add_good(row.place)
            yield row
        yield from queue

    def _shape_of(self, rows: list[Row]) -> Shape | None:
        if not rows:
            return None
        source, columns = rows[0].place.source, list(dict.fromkeys(name for row in rows for name in row.fields))
        filled = ([name for name, value in row.fields.items() if value is not None] for row in rows)
        votes = Counter(shape for names in filled if (shape := recognise(self._shapes, names)))
        shape = max(votes, key=votes.__getitem__) if votes else recognise(self._shapes, columns)
        if shape is None:
            raise UsageError(_unrecognised(source, columns, nested_paths(rows[0].fields), self._shapes))

        used = [name for name in columns if any(is_read(shape, name, row.fields.get(name)) for row in rows)]
        unused = [name for name in columns if name not in used and name not in map(root_of, used)]
        beside = (field for row in rows for field in fields_beside_paths(row, used).items())
        unused += dict.fromkeys(path for path, value in beside if not is_empty(value))
        description = f"{shape.name}, from {quoted(used)}" + (f" (not used: {quoted(unused)})" if unused else "")
        if description not in self._described:
            self._described.add(description)
            logger.info("%s: the shape is %s.", source, description)
        if shape.name not in self.shape_names:
            self.shape_names.append(shape.name)
        return shape


def _source(item: Row | Entry) -> str:
    return item.place if isinstance(item.place, str) else item.place.source


def _entries(row: Row, shape: Shape | None) -> Iterator[Entry]:
    assert shape is not None
    # Arrow gives each object in a column the keys of all the others, as nulls: one tool's arguments to another.
    fields = _without_nulls(row.fields) if row.place.unit == "row" else row.fields
    # pandas writes NaN for a missing value of any type.
    fields = {name: value for name, value in fields.items() if value == value}
    if is_rejected(shape, fields):
        yield Entry(row.place, Pretokenised([], []), [RowNotice.REJECTED])
        return
    suspect = {
        name: value for name, value in fields.items() if _may_affect_training(name) and not is_read(shape, name, value)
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
        if isinstance(record, Document) and len(record.text) > MAX_TOKENISED_CHARACTERS:
            first, *others = _split_document(record.text)
            yield Entry(row.place, first, findings)
            yield from (Entry(row.place, piece) for piece in others)
        else:
            yield Entry(row.place, record, findings)


def _meaningful_beside_paths(row: Row, shape: Shape) -> dict[str, Any]:
    """The nested fields that would have been read, or warned of, had they been columns."""
    return {
        path: value
        for path, value in fields_beside_paths(row, shape.required).items()
        if last_step(path) in shape.optional or _may_affect_training(last_step(path))
    }


@functools.lru_cache(maxsize=1024)
def _may_affect_training(column: str) -> bool:
    """Whether the name suggests that ignoring the column could train tokens that were meant to be masked."""
    return meaning_of("mask", column) is not None or role_of_column(column) in ("a mask", "a weight", "a label")


def _split_document(text: str) -> Iterator[Document]:
    """A long document in pieces. Where they can, they end with a word, across which no tokenizer looks."""
    if text.isspace():
        yield Document("")
        return
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if found := _END_OF_WORD.search(text, end, end + _PIECE_CHARACTERS):
            end = found.start()
        if end + _CONTEXT_CHARACTERS >= len(text):
            end = len(text)
        before, after = text[max(start - _CONTEXT_CHARACTERS, 0) : start], text[end : end + _CONTEXT_CHARACTERS]
        yield Document(text[start:end], before, after)
        start = end


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(item) for item in value]
    return value


def _pieces(lines: Iterable[Row | Entry]) -> Iterator[Entry]:
    """A plain-text file as one document, in pieces that can be tokenised apart and in bounded memory."""
    before, lines_held, size, boundary, place = "", list[str](), 0, 0, None
    for line in lines:
        if isinstance(line, Entry):
            yield line
            continue
        place = place or line.place
        lines_held.append(line.fields["text"])
        size += len(lines_held[-1])
        if not boundary and size >= _PIECE_CHARACTERS:
            boundary = size
        if not line.continues:
            yield Entry(place, Document("".join(lines_held), before))
            before, lines_held, size, boundary, place = "", [], 0, 0, None
        elif boundary and size >= boundary + _CONTEXT_CHARACTERS:
            text = "".join(lines_held)
            yield Entry(place, Document(text[:boundary], before, text[boundary : boundary + _CONTEXT_CHARACTERS]))
            before, lines_held, size, boundary = (
                text[boundary - _CONTEXT_CHARACTERS : boundary],
                [text[boundary:]],
                size - boundary,
                0,
            )


def _unrecognised(source: str, columns: list[str], paths: list[str], shapes: list[Shape]) -> str:
    nested = f" A flag can also name a nested field: {quoted(paths)}." if paths else ""
    if len(shapes) == 1:
        missing = [name for name in shapes[0].required if name not in columns]
        return f"{source} has no column {quoted(missing)}. Its columns are {quoted(columns)}.{nested}"
    return (
        f"{source}: the columns {quoted(columns)} are not a known shape, such as text, messages, prompt/completion, "
        f"question/answer or instruction/output. {COLUMN_ADVICE}{nested}"
    )
