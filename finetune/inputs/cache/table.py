"""The format: rows of integer arrays of any length, in flat files that are memory-mapped.

A table is a folder. For each column, `NAME.values` holds all rows' numbers end to end and `NAME.offsets` says where
each row starts. `digests` holds a hash of each row, and `table.json` the columns' types, the files' checksums and the
builder's notes.

Everything that is read is verified: all files but large `values` files on opening, and each row by its hash.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import numpy.typing as npt
import xxhash

from engines.errors import DamagedData

_OFFSET = "<i8"
_DIGEST = "<u8"
_DESCRIPTION_FILE = "table.json"
_DAMAGE_MARKER = "damaged"
# Damage that is found on opening costs only a rebuild, and not a restart. Larger files would slow every start.
_MAX_BYTES_CHECKED_ON_OPENING = 64 << 20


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
        typed = [{name: np.asarray(row[name], dtype) for name, dtype in columns.items()} for row in rows]
        for name, dtype in columns.items():
            cells = [row[name] for row in typed]
            values[name] = np.concatenate(cells) if cells else np.empty(0, dtype)
            lengths[name] = np.array([len(cell) for cell in cells], _OFFSET)
        return cls(values, lengths, np.array([_row_digest(row.values()) for row in typed], _DIGEST))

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
        self._checksums = {name: xxhash.xxh3_64() for name in names}
        for name in columns:
            self._write(f"{name}.offsets", np.zeros(1, _OFFSET))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def append(self, chunk: Chunk) -> None:
        for name in self._columns:
            ends = self._ends[name] + np.cumsum(chunk.lengths[name])
            self._write(f"{name}.values", chunk.values[name])
            self._write(f"{name}.offsets", ends.astype(_OFFSET))
            self._ends[name] += len(chunk.values[name])
        self._write("digests", chunk.digests)
        self.rows += len(chunk)

    def finish(self, notes: Mapping[str, Any]) -> None:
        """Write the description, and flush every file to disk."""
        content = {
            "columns": self._columns,
            "sizes": {name: file.tell() for name, file in self._files.items()},
            "checksums": {name: checksum.hexdigest() for name, checksum in self._checksums.items()},
            "notes": notes,
        }
        description = self._open_files.enter_context((self._folder / _DESCRIPTION_FILE).open("wb"))
        description.write(_with_checksum(json.dumps(content).encode()))
        for file in (*self._files.values(), description):
            file.flush()
            os.fsync(file.fileno())

    def _write(self, name: str, numbers: np.ndarray) -> None:
        content = numbers.tobytes()
        self._files[name].write(content)
        self._checksums[name].update(content)


class Table:
    """A finished table, or some of its rows. It pickles as its path, so a loader's workers share its pages."""

    def __init__(self, folder: Path, selection: np.ndarray | None = None) -> None:
        """Raises OSError or ValueError if the folder is missing or damaged."""
        description = _read_description(folder)
        self.folder = folder
        self.columns: dict[str, str] = description["columns"]
        self._checksums: dict[str, str] = description["checksums"]
        for name, size in description["sizes"].items():
            # A job reads all the offsets and digests in any case, for the lengths and the fingerprint.
            is_checked = size <= _MAX_BYTES_CHECKED_ON_OPENING or not name.endswith(".values")
            if (folder / name).stat().st_size != size or (is_checked and not self._matches_checksum(name)):
                raise ValueError(f"{folder / name} is damaged")
        self.notes: dict[str, Any] = description["notes"]
        self._selection = selection
        self._lengths: dict[str, np.ndarray] = {}
        self._values = {name: _map(folder / f"{name}.values", dtype) for name, dtype in description["columns"].items()}
        self._offsets = {name: _map(folder / f"{name}.offsets", _OFFSET) for name in self._values}
        self._digests = _map(folder / "digests", _DIGEST)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self._selection)

    def __len__(self) -> int:
        return len(self._digests if self._selection is None else self._selection)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """One row's cells. Raises DamagedData if they are damaged."""
        row = range(len(self))[index]
        if self._selection is not None:
            row = self._selection[row]
        # Copies, so that what is used is what was checked.
        cells = {name: self._values[name][ends[row] : ends[row + 1]].copy() for name, ends in self._offsets.items()}
        if _row_digest(cells.values()) != int(self._digests[row]):
            self._raise_damaged(f"example {row + 1:,}")
        return cells

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self[index] for index in range(len(self)))

    def select(self, indices: npt.ArrayLike) -> Self:
        """A view of the given rows."""
        return type(self)(self.folder, self._selected(np.arange(len(self._digests)))[np.asarray(indices, np.int64)])

    def values(self, column: str) -> np.ndarray:
        """One column's cells, end to end. Raises DamagedData if they are damaged."""
        if not self._matches_checksum(f"{column}.values"):
            self._raise_damaged(f"{column}.values")
        if self._selection is None:
            return self._values[column]
        lengths = self.lengths(column)
        shifts = self._offsets[column][self._selection] - (np.cumsum(lengths) - lengths)
        return self._values[column][np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def lengths(self, column: str) -> np.ndarray:
        """The length of each row's cell. Cached, since a loader asks once for each example."""
        if column not in self._lengths:
            self._lengths[column] = self._selected(np.diff(self._offsets[column]))
        return self._lengths[column]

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

    def _matches_checksum(self, name: str) -> bool:
        return xxhash.xxh3_64_hexdigest(_map(self.folder / name, "u1").data) == self._checksums[name]

    def _raise_damaged(self, part: str) -> NoReturn:
        # Where the cache cannot be written, the next run finds and reports the same damage.
        with suppress(OSError):
            (self.folder / _DAMAGE_MARKER).touch()
        raise DamagedData(
            f"the data cache in {self.folder} is damaged: {part} does not match its checksum. Nothing was trained on "
            "it. Run the command again, with --resume_from_checkpoint auto if it saved a checkpoint, and the cache "
            "is rebuilt. If this recurs, name another disk with --cache_dir."
        )


def _row_digest(cells: Iterable[np.ndarray]) -> int:
    """Checkpoints identify their data by these digests, so this must never change."""
    digest = xxhash.xxh3_64()
    for cell in cells:
        # Widened, so that a row's digest does not depend on how compactly it is stored.
        digest.update(len(cell).to_bytes(8, "little") + cell.astype("<i8").tobytes())
    return digest.intdigest()


def _with_checksum(content: bytes) -> bytes:
    return b'{"checksum": "%s", "table": %s}' % (xxhash.xxh3_64_hexdigest(content).encode(), content)


def _read_description(folder: Path) -> dict[str, Any]:
    stored = (folder / _DESCRIPTION_FILE).read_bytes()
    content = stored.partition(b'"table": ')[2][:-1]
    if stored != _with_checksum(content) or (folder / _DAMAGE_MARKER).exists():
        raise ValueError(f"{folder} is damaged")
    return json.loads(content)


def _map(path: Path, dtype: str) -> np.ndarray:
    # An empty file cannot be mapped, and a plain array is several times quicker to slice than numpy's subclass.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
