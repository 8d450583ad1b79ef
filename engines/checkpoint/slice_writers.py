"""Which rank writes the optimizer state of each slice of a parameter, and how the manifest records that.

The record lists *series*: `count` slices of one `size` that follow one another from `start`, of which the first is
written by `rank`, the next by `rank + rank_step`, and so on. Under ZeRO-3 a parameter has one or two on any number of
ranks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from engines.backends.base import Backend
from engines.backends.optimizer_layout import stateful_params
from engines.backends.slice_table import HeldSlice, SliceTable
from engines.backends.slices import ParamRange


class SliceWriters:
    """Collective to construct. Of the ranks that hold a slice, the one with the least to write so far writes it."""

    def __init__(self, backend: Backend) -> None:
        world = backend.world
        held = {
            each.name: HeldSlice(each.start, each.size, each.columns, flat_param.parameter.dtype)
            for flat_param in stateful_params(backend)
            for each in flat_param.ranges
        }
        self._rank, self._table = world.rank, SliceTable(world, backend.parameters, held)
        self._ranks: dict[str, np.ndarray] = {}
        load = np.zeros(world.size, dtype=np.int64)
        # The largest first, so that the small ones can even out the ranks' loads.
        for name in sorted(backend.parameters, key=lambda name: -backend.shapes[name].numel()):
            if len(ranks := self._table.holders(name, load)):
                self._ranks[name] = ranks
                load[ranks] += self._table.sizes(name)[ranks]

    def own(self, ranges: Iterable[ParamRange]) -> list[ParamRange]:
        """Those of this rank's ranges that it writes."""
        return [each for each in ranges if self._rank in self._ranks[each.name]]

    def writes_first_slice(self, name: str) -> bool:
        return self._ranks[name][0] == self._rank

    def as_record(self) -> dict[str, list[dict[str, Any]]]:
        return {
            name: [self._describe(name, series) for series in self._table.series(name, ranks)]
            for name, ranks in sorted(self._ranks.items())
        }

    def _describe(self, name: str, ranks: np.ndarray) -> dict[str, Any]:
        (first,) = self._table.slices(name, ranks[:1])
        return {
            "start": first.start,
            "size": first.size,
            "columns": first.columns,
            "count": len(ranks),
            "rank": int(ranks[0]),
            "rank_step": int(ranks[1] - ranks[0]) if len(ranks) > 1 else 0,
        }


def writers_of(wanted: ParamRange, record: Mapping[str, Sequence[dict[str, Any]]]) -> list[int]:
    """The ranks that wrote the state of a range. If no slice has its columns, they are all the parameter's writers."""
    stored = [series for series in record.get(wanted.name, ()) if series["size"]]
    alike = [series for series in stored if tuple(series["columns"] or ()) == (wanted.columns or ())]
    ranks = []
    for series in alike or stored:
        first, end = 0, series["count"]
        if alike:
            offset = wanted.start - series["start"]
            first, end = max(offset // series["size"], 0), min(math.ceil((offset + wanted.size) / series["size"]), end)
        ranks += [series["rank"] + number * series["rank_step"] for number in range(first, end)]
    return ranks
