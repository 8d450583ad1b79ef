"""Which slice of each tensor each rank holds.

With 512 ranks and a 70B model there are 370,000 slices. So they are exchanged and searched as one array of integers.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from engines.backends.slices import Columns
from engines.distributed.world import World

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_FIELDS = _START, _SIZE, _FIRST_COLUMN, _END_COLUMN, _DTYPE = range(5)
_ABSENT = (-1,) * len(_FIELDS)


class HeldSlice(NamedTuple):
    start: int
    size: int
    columns: Columns
    dtype: torch.dtype


class SliceTable:
    """Collective to construct. `own` has this rank's slices. Two ranks' slices of a tensor are equal or disjoint."""

    def __init__(self, world: World, names: Iterable[str], own: Mapping[str, HeldSlice]) -> None:
        rows = {name: _as_row(own[name]) if name in own else _ABSENT for name in names}
        by_rank = world.stack(torch.tensor(list(rows.values()), dtype=torch.int64).view(-1, len(_FIELDS))).numpy()
        self._fields = dict(zip(rows, np.ascontiguousarray(by_rank.transpose(1, 2, 0)), strict=True))
        """For each tensor, an array that is indexed by field and then by rank."""

    def sizes(self, name: str) -> np.ndarray:
        """The size of each rank's slice of a tensor, or -1 for a rank that has none."""
        return self._fields[name][_SIZE]

    def holders(self, name: str, costs: np.ndarray) -> np.ndarray:
        """For each distinct slice of a tensor, by columns and then by start, its holder that has the least cost."""
        starts, sizes, first_columns = self._fields[name][: _FIRST_COLUMN + 1]
        ranks = np.lexsort((costs, starts, first_columns))
        ranks = ranks[sizes[ranks] >= 0]
        starts, first_columns = starts[ranks], first_columns[ranks]
        is_first = np.ones(len(ranks), dtype=bool)
        is_first[1:] = (starts[1:] != starts[:-1]) | (first_columns[1:] != first_columns[:-1])
        return ranks[is_first]

    def slices(self, name: str, ranks: np.ndarray) -> list[HeldSlice]:
        return [_from_row(*row) for row in self._fields[name][:, ranks].T.tolist()]

    def series(self, name: str, ranks: np.ndarray) -> list[np.ndarray]:
        """Split `holders` into evenly spaced ranks whose slices have the same size, and follow one another."""
        starts, sizes, first_columns = (field[ranks] for field in self._fields[name][: _FIRST_COLUMN + 1])
        rank_steps = ranks[1:] - ranks[:-1]
        follows = (starts[1:] == starts[:-1] + sizes[:-1]) & (sizes[1:] == sizes[:-1])
        follows &= (first_columns[1:] == first_columns[:-1]) & (rank_steps == rank_steps[:1])
        return np.split(ranks, np.flatnonzero(~follows) + 1)


def _as_row(held: HeldSlice) -> tuple[int, ...]:
    return held.start, held.size, *(held.columns or (-1, -1)), _DTYPES.index(held.dtype)


def _from_row(start: int, size: int, first_column: int, end_column: int, dtype: int) -> HeldSlice:
    return HeldSlice(start, size, None if first_column < 0 else (first_column, end_column), _DTYPES[dtype])
