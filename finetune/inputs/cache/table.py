"""The format: rows of integer arrays of any length, in flat files that are memory-mapped.

A table is a folder. For each column, `NAME.values` holds all rows' numbers end to end and `NAME.offsets` says where
each row starts. `digests` holds a hash of each row, and `table.json` the columns' types and the builder's notes.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import xxhash

_OFFSET = "<i8"
_DIGEST = "<u8"


def compact_dtype(bound: int) -> str:
    """The narrowest type that holds the numbers from 0 up to `bound`, exclusive."""
    return np.min_scalar_type(bound - 1).newbyteorder("<").str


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
        hashes = [xxhash.xxh3_64() for _ in rows]
        for name, dtype in columns.items():
            cells = [np.asarray(row[name], dtype) for row in rows]
            values[name] = np.concatenate(cells) if cells else np.empty(0, dtype)
            lengths[name] = np.array([len(cell) for cell in cells], _OFFSET)
            for row_hash, cell in zip(hashes, cells, strict=True):
                # Widened, so that a row's digest does not depend on how compactly it is stored.
                row_hash.update(len(cell).to_bytes(8, "little") + cell.astype("<i8").tobytes())
        return cls(values, lengths, np.array([row_hash.intdigest() for row_hash in hashes], _DIGEST))

    def __len__(self) -> int:
        return len(self.digests)


class TableWriter:
    """Appends chunks to a new table. Use it in a `with` block, and end with `finish`."""

    def __init__(self, folder: Path, columns: Mapping[str, str]) -> None:
        self.rows = 0
        self._folder = folder
        self._columns = dict(columns)
        self._ends = dict.fromkeys(columns, 0)
        names = ["digests", *(f"{name}.{part}" for name in columns for part in ("values", "offsets"))]
        with ExitStack() as stack:
            self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
            self._open_files = stack.pop_all()
        for name in columns:
            self._files[f"{name}.offsets"].write(np.zeros(1, _OFFSET).tobytes())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def append(self, chunk: Chunk) -> None:
        for name in self._columns:
            ends = self._ends[name] + np.cumsum(chunk.lengths[name])
            self._files[f"{name}.values"].write(chunk.values[name].tobytes())
            self._files[f"{name}.offsets"].write(ends.astype(_OFFSET).tobytes())
            self._ends[name] += len(chunk.values[name])
        self._files["digests"].write(chunk.digests.tobytes())
        self.rows += len(chunk)

    def finish(self, notes: Mapping[str, Any]) -> None:
        """Write the description, and wait until all has reached the disk."""
        sizes = {name: file.tell() for name, file in self._files.items()}
        description = self._open_files.enter_context((self._folder / "table.json").open("wb"))
        description.write(json.dumps({"columns": self._columns, "sizes": sizes, "notes": notes}).encode())
        for file in (*self._files.values(), description):
            file.flush()
            os.fsync(file.fileno())


class Table:
    """A finished table, or some of its rows. It pickles as its path, so a loader's workers share its pages."""

    def __init__(self, folder: Path, selection: np.ndarray | None = None) -> None:
        """Raises OSError or ValueError if the folder is missing or damaged."""
        description = json.loads((folder / "table.json").read_bytes())
        for name, size in description["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} should have {size} bytes")
        self.folder = folder
        self.notes: dict[str, Any] = description["notes"]
        self._selection = selection
        self._values = {name: _map(folder / f"{name}.values", dtype) for name, dtype in description["columns"].items()}
        self._offsets = {name: _map(folder / f"{name}.offsets", _OFFSET) for name in self._values}
        self._digests = _map(folder / "digests", _DIGEST)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._selection)

    def __len__(self) -> int:
        return len(self._digests if self._selection is None else self._selection)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """One row's cells, as read-only views."""
        row = range(len(self))[index]
        if self._selection is not None:
            row = self._selection[row]
        return {name: self._values[name][starts[row] : starts[row + 1]] for name, starts in self._offsets.items()}

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def select(self, indices: npt.ArrayLike) -> Self:
        """A view of the given rows."""
        return type(self)(self.folder, self._selected(np.arange(len(self._digests)))[np.asarray(indices, np.int64)])

    def values(self, column: str) -> np.ndarray:
        """One column's cells, end to end."""
        if self._selection is None:
            return self._values[column]
        lengths = self.lengths(column)
        shifts = self._offsets[column][self._selection] - (np.cumsum(lengths) - lengths)
        return self._values[column][np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def lengths(self, column: str) -> np.ndarray:
        return self._selected(np.diff(self._offsets[column]))

    @property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each row."""
        return self._selected(self._digests)

    @property
    def fingerprint(self) -> str:
        """Equal for two tables exactly when they hold the same rows in the same order, wherever they were built."""
        return xxhash.xxh3_128_hexdigest(self.digests.tobytes())

    def _selected(self, per_row: np.ndarray) -> np.ndarray:
        return per_row if self._selection is None else per_row[self._selection]


def _map(path: Path, dtype: str) -> np.ndarray:
    # An empty file cannot be mapped, and a plain array is several times quicker to slice than numpy's subclass.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
