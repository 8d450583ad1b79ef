"""Drawing validation examples out of a table of training examples."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from engines.errors import UsageError
from finetune.inputs.cache.table import Table
from finetune.inputs.options import DataOptions
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)

SAME_ROW = "same_row"
"""An optional column. An example with one value in it is held out together with the example before it."""

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS


def hold_out(table: Table, options: DataOptions, seed: int, *, limits_rows: bool = False) -> tuple[Table, Table]:
    """The training and the validation examples, each within its `max_*_samples` of examples, or else of rows.

    They are drawn by a hash of their tokens and the seed, which no library upgrade changes. One process draws them
    once, in constant memory.
    """
    percentage = options.validation_split_percentage
    assert percentage is not None
    draw, key = _Draw(table, percentage, seed), [percentage, seed]
    validation = table.select(["validation", key], draw.is_held_out)
    train = table.select(["train", key], lambda: (~mask for mask in draw.is_held_out()))
    logger.info("Holding out %s of %s for validation.", f"{len(validation):,}", counted(len(table), "example"))
    first = _first_rows if limits_rows else Table.first
    return first(train, options.max_train_samples), first(validation, options.max_eval_samples)


def row_bounds(table: Table) -> np.ndarray:
    """The index of each row's first example, and then the number of examples."""
    return np.append(np.flatnonzero(np.asarray(table.lengths(SAME_ROW)) == 0), len(table))


def _first_rows(table: Table, count: int | None) -> Table:
    return table if count is None else table.first(int(row_bounds(table)[: count + 1][-1]))


@dataclass(frozen=True)
class _Draw:
    """Holds out the examples with the lowest keys, and among equal keys the earliest.

    Only an example that is the first of its row has a key. It takes the others of that row along.
    """

    table: Table
    percentage: float
    seed: int

    def is_held_out(self) -> Iterator[np.ndarray]:
        """For each example, in chunks."""
        highest, ties_left = self._threshold
        previous = False
        for keys, is_first in self._keys():
            is_drawn = keys < highest
            ties = np.flatnonzero(keys == highest)[:ties_left]
            is_drawn[ties] = True
            ties_left -= len(ties)
            # A chunk may start within the row that the last one ended in.
            mask = np.append(previous, is_drawn)[np.cumsum(is_first)]
            previous = mask[-1]
            yield mask

    @functools.cached_property
    def _threshold(self) -> tuple[np.uint64, int]:
        """The highest key that is held out, and how many examples with that key are. This is a radix select."""
        rows = len(self.table) - (self.table.total_length(SAME_ROW) if SAME_ROW in self.table.columns else 0)
        if rows < 2:
            raise UsageError("--validation_split_percentage needs at least two examples, and the data gives one.")
        wanted, lowest = min(max(round(rows * self.percentage / 100), 1), rows - 1), np.uint64(0)
        for shift in reversed(range(0, 64, _DIGIT_BITS)):
            counts = np.zeros(_DIGITS, np.int64)
            for keys, _ in self._keys():
                # A key below `lowest` wraps around, and so is out of range like those with higher leading digits.
                digits = (keys - lowest) >> np.uint64(shift)
                counts += np.bincount(digits[digits < _DIGITS].astype(np.int64), minlength=_DIGITS)
            digit = int(np.searchsorted(np.cumsum(counts), wanted))
            wanted -= int(counts[:digit].sum())
            lowest += np.uint64(digit << shift)
        return lowest, wanted

    def _keys(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each chunk: the keys, and which of its examples have one."""
        # Multiplying by an odd number permutes the 64-bit integers.
        multiplier = np.uint64(xxhash.xxh3_64_intdigest(str(self.seed).encode()) | 1)
        if SAME_ROW not in self.table.columns:
            for digests in self.table.digest_chunks():
                yield digests * multiplier, np.ones(len(digests), bool)
            return
        for digests, marks in zip(self.table.digest_chunks(), self.table.length_chunks(SAME_ROW), strict=True):
            yield digests[marks == 0] * multiplier, marks == 0
