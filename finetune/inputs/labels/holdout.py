"""A stratified sample of the training rows, the same on every machine and in every version."""

import hashlib
import heapq
import itertools
import struct
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import IO

import numpy as np

from engines.errors import UsageError
from finetune.inputs.labels.label_space import Target

_Row = tuple[float, int, int]
"""Its stratum, its place in the shuffle, and its position."""

_STORED_ROW = struct.Struct("dqq")
_RUN_ROWS = 1 << 17
_READ_BYTES = 512 * _STORED_ROW.size
_MAX_BYTES_IN_MEMORY = 1 << 24


def held_out_rows(targets: Iterable[Target], percentage: float, seed: int) -> np.ndarray:
    """The positions of the rows to hold out, in order.

    The rows are sorted by target, shuffled within each by a hash of the seed and their position, and taken at even
    intervals. So each class, each combination of labels, and each range of values is sampled in proportion, to within
    a row. It is an external merge sort, so only the result takes memory.
    """
    is_single_label, size = False, 0

    def rows() -> Iterator[_Row]:
        nonlocal is_single_label, size
        for position, target in enumerate(targets):
            is_single_label, size = isinstance(target, int), position + 1
            yield _hash(repr(target)) if isinstance(target, tuple) else target, _hash(f"{seed}:{position}"), position

    with tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as file:
        runs = _write_sorted_runs(rows(), file)
        count = min(max(int(size * percentage / 100 + 0.5), 1), size - 1)
        ranks = ((2 * number + 1) * size // (2 * count) for number in range(count))
        held = _taken(heapq.merge(*(_read_run(file, *run) for run in runs)), ranks, keeps_one_of_each=is_single_label)
    if not len(held):
        raise UsageError(f"--validation_split_percentage: {size} rows are too few to hold any out.")
    held.sort()
    return held


def _taken(rows: Iterable[_Row], ranks: Iterator[int], *, keeps_one_of_each: bool) -> np.ndarray:
    """The positions of the sorted rows that have these ranks."""
    held, rank, wanted = array("q"), 0, next(ranks, None)
    for _, stratum in itertools.groupby(rows, itemgetter(0)):
        first_rank, start = rank, len(held)
        for _, _, position in stratum:
            if rank == wanted:
                held.append(position)
                wanted = next(ranks, None)
            rank += 1
        # A class that is held out entirely could not be learned, so its first row stays.
        if keeps_one_of_each and len(held) - start == rank - first_rank:
            del held[held.index(min(held[start:]), start)]
    return np.asarray(held)


def _write_sorted_runs(rows: Iterator[_Row], file: IO[bytes]) -> list[tuple[int, int]]:
    """Return where each run starts and stops."""
    bounds = [0]
    while run := b"".join(itertools.starmap(_STORED_ROW.pack, sorted(itertools.islice(rows, _RUN_ROWS)))):
        try:
            file.write(run)
            file.flush()
        except OSError as error:
            raise UsageError(
                f"--validation_split_percentage cannot sort the rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Name another folder in TMPDIR."
            ) from error
        bounds.append(file.tell())
    return list(itertools.pairwise(bounds))


def _read_run(file: IO[bytes], start: int, stop: int) -> Iterator[_Row]:
    for offset in range(start, stop, _READ_BYTES):
        file.seek(offset)
        yield from _STORED_ROW.iter_unpack(file.read(min(_READ_BYTES, stop - offset)))


def _hash(text: str) -> int:
    """48 bits, which a float holds exactly."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")
