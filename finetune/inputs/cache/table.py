"""The format: rows of integer arrays of any length, in flat files that are read a row at a time.

A table is a folder. For each column, `NAME.values` holds all rows' numbers end to end and `NAME.offsets` says where
each row starts. `digests` holds a hash of each row, and `table.json` the columns' types and the builder's notes.

Opening a table and reading a row take constant time and memory. Whatever needs all the rows is computed once, a
chunk at a time, and stored within the table's folder.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt
import xxhash

from finetune.inputs.cache.folder import CachedFolder, FolderWriter

T = TypeVar("T")

_OFFSET = "<i8"
_DIGEST = "<u8"
_CHUNK_ROWS = 1 << 18
_CHUNK_VALUES = 1 << 21


def compact_dtype(bound: int) -> str:
    """The narrowest type that holds the numbers from 0 up to `bound`, exclusive."""
    return np.min_scalar_type(bound - 1).newbyteorder("<").str


def text_cell(text: str) -> np.ndarray:
    """A text as it is stored in a column of type `<u1`."""
    return np.frombuffer(text.encode(), np.uint8)


def cell_text(cell: np.ndarray) -> str:
    return cell.tobytes().decode()


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows in their stored form, so that workers do the packing and the writer only appends."""

    values: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]
    digests: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, npt.ArrayLike]], columns: Mapping[str, str]) -> Self:
        """`columns` maps each name to a numpy type. Each cell of `rows` is a flat sequence of numbers."""
        values, lengths = {}, {}
        typed = [{name: np.asarray(row[name], dtype) for name, dtype in columns.items()} for row in rows]
        for name, dtype in columns.items():
            cells = [row[name] for row in typed]
            values[name] = np.concatenate(cells) if cells else np.empty(0, dtype)
            lengths[name] = np.array([len(cell) for cell in cells], _OFFSET)
        return cls(values, lengths, np.array([_row_digest(row.values()) for row in typed], _DIGEST))

    def __len__(self) -> int:
        return len(self.digests)


class TableWriter:
    """Appends chunks to a new table."""

    def __init__(self, folder: FolderWriter, columns: Mapping[str, str]) -> None:
        self._values = {name: folder.array(f"{name}.values", dtype) for name, dtype in columns.items()}
        self._offsets = {name: folder.array(f"{name}.offsets", _OFFSET) for name in columns}
        self._digests = folder.array("digests", _DIGEST)
        self._longest = dict.fromkeys(columns, 0)
        self._fingerprint = xxhash.xxh3_128()
        for offsets in self._offsets.values():
            offsets.append([0])

    @property
    def rows(self) -> int:
        return self._digests.length

    def append(self, chunk: Chunk) -> None:
        for name, values in self._values.items():
            self._offsets[name].append(values.length + np.cumsum(chunk.lengths[name]))
            values.append(chunk.values[name])
            self._longest[name] = max(self._longest[name], int(chunk.lengths[name].max(initial=0)))
        self._digests.append(chunk.digests)
        self._fingerprint.update(chunk.digests.tobytes())

    def description(self) -> dict[str, Any]:
        return {
            "columns": {name: values.dtype for name, values in self._values.items()},
            "longest": self._longest,
            "rows": self.rows,
            "fingerprint": self._fingerprint.hexdigest(),
        }


class Table:
    """A finished table, or some of its rows. It pickles as its path. Reading damage raises DamagedData."""

    def __init__(self, stored: CachedFolder, selection: CachedFolder | None = None, limit: int | None = None) -> None:
        self.folder = stored.path
        self.columns: dict[str, str] = stored.description["columns"]
        self.notes: dict[str, Any] = stored.description["notes"]
        self._stored, self._selection = stored, selection
        self._values = {name: stored.arrays[f"{name}.values"] for name in self.columns}
        self._offsets = {name: stored.arrays[f"{name}.offsets"] for name in self.columns}
        self._digests = stored.arrays["digests"]
        self._rows = None if selection is None else selection.arrays["rows"]
        size = len(self._digests if self._rows is None else self._rows)
        self._length = size if limit is None else min(size, limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._stored, self._selection, self._length)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """One row's cells."""
        row = self._stored_row(index)
        return {name: self._values[name].read(*self._span(name, row)) for name in self.columns}

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def cell(self, column: str, index: int) -> np.ndarray:
        return self._values[column].read(*self._span(column, self._stored_row(index)))

    def length(self, column: str, index: int) -> int:
        """The length of one cell."""
        start, stop = self._span(column, self._stored_row(index))
        return stop - start

    def lengths(self, column: str) -> "Lengths":
        return Lengths(self, column)

    def total_length(self, column: str) -> int:
        """The sum of `lengths`."""
        if self._has_all_rows:
            return len(self._values[column])
        return self.remembered(["total", column], lambda: sum(int(part.sum()) for part in self.length_chunks(column)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tables exactly when they hold the same rows in the same order, wherever they were built."""
        if self._has_all_rows:
            return self._stored.description["fingerprint"]
        return self.remembered("fingerprint", lambda: _fingerprint(self.digest_chunks()))

    def first(self, count: int | None) -> Self:
        """A view of the first `count` rows, or of all."""
        return type(self)(self._stored, self._selection, len(self) if count is None else min(count, len(self)))

    def unselected(self) -> Self:
        """The table that this is a view of."""
        return type(self)(self._stored)

    def select(self, key: Any, masks: Callable[[], Iterable[np.ndarray]]) -> Self:
        """A view of the rows for which `masks()`, end to end, are true. It is stored under `key`, which is JSON."""

        def build(folder: FolderWriter) -> dict[str, Any]:
            rows, start = folder.array("rows", compact_dtype(len(self._digests) + 1)), 0
            for mask in masks():
                stop = start + len(mask)
                stored = np.arange(start, stop) if self._rows is None else self._rows.read(start, stop)
                rows.append(stored[np.flatnonzero(mask)])
                start = stop
            return {}

        return type(self)(self._stored, self._stored.derived(self._key(key), build, "select examples"))

    def remembered(self, key: Any, compute: Callable[[], T]) -> T:
        """`compute()`, which one process runs once for these rows and this `key`. The key and the result are JSON."""
        stored = self._stored.derived(self._key(key), lambda _: {"result": compute()}, "go through the examples")
        return stored.description["result"]

    def digest_chunks(self) -> Iterator[np.ndarray]:
        """A 64-bit hash of each row, in chunks of bounded size."""
        for start, stop, chosen in self._windows(_CHUNK_ROWS):
            yield self._digests.read(start, stop)[chosen]

    def length_chunks(self, column: str) -> Iterator[np.ndarray]:
        """The length of each row's cell, in the same chunks as the digests."""
        for start, stop, chosen in self._windows(_CHUNK_ROWS):
            yield np.diff(self._offsets[column].read(start, stop + 1))[chosen]

    def value_chunks(self, column: str) -> Iterator[np.ndarray]:
        """One column's cells, end to end, in chunks of bounded size. No cell spans two chunks."""
        longest = max(self._stored.description["longest"][column], 1)
        for start, stop, chosen in self._windows(min(max(_CHUNK_VALUES // longest, 1), _CHUNK_ROWS)):
            offsets = self._offsets[column].read(start, stop + 1)
            is_chosen = np.zeros(stop - start, bool)
            is_chosen[chosen] = True
            yield self._values[column].read(int(offsets[0]), int(offsets[-1]))[is_chosen.repeat(np.diff(offsets))]

    def values(self, column: str) -> np.ndarray:
        """One column's cells, end to end, in memory."""
        return np.concatenate([np.empty(0, self.columns[column]), *self.value_chunks(column)])

    @property
    def _has_all_rows(self) -> bool:
        return len(self) == len(self._digests)

    def _key(self, key: Any) -> list[Any]:
        selection = None if self._selection is None else self._selection.path.name
        return [self._stored.description["fingerprint"], selection, len(self), key]

    def _stored_row(self, index: int) -> int:
        position = range(len(self))[index]
        return position if self._rows is None else self._rows.read(position, position + 1).item()

    def _span(self, column: str, row: int) -> list[int]:
        return self._offsets[column].read(row, row + 2).tolist()

    def _windows(self, size: int) -> Iterator[tuple[int, int, np.ndarray | slice]]:
        """Ranges of at most `size` stored rows, each with the positions in it of the rows that this view has."""
        if self._rows is None:
            for start in range(0, len(self), size):
                yield start, min(start + size, len(self)), slice(None)
            return
        for chunk in self._rows.chunks(len(self)):
            rows = chunk.astype(np.int64)
            for window in np.split(rows, np.flatnonzero(np.diff(rows // size)) + 1):
                yield int(window[0]), int(window[-1]) + 1, window - window[0]


@dataclass(frozen=True)
class Lengths:
    """The length of each row's cell in one column, read on demand. `np.asarray` reads them all."""

    table: Table
    column: str

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> int:
        return self.table.length(self.column, index)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.table.length_chunks(self.column)], dtype=dtype)


def _fingerprint(digests: Iterable[np.ndarray]) -> str:
    fingerprint = xxhash.xxh3_128()
    for chunk in digests:
        fingerprint.update(chunk.tobytes())
    return fingerprint.hexdigest()


def _row_digest(cells: Iterable[np.ndarray]) -> int:
    """Checkpoints identify their data by these digests, so this must never change."""
    digest = xxhash.xxh3_64()
    for cell in cells:
        # Widened, so that a row's digest does not depend on how compactly it is stored.
        digest.update(len(cell).to_bytes(8, "little") + cell.astype("<i8").tobytes())
    return digest.intdigest()
