"""An evaluation set with named parts, each of which gets a loss of its own from the same pass."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engines.data.mixture import Mixture
from engines.data.sampler import Position, Sampler


class Parts(Mixture):
    """Some datasets end to end. `sizes` divides their examples, in order, into named parts of at least one."""

    def __init__(self, datasets: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        super().__init__(datasets)
        bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
        self.parts = {name: range(*bound) for name, bound in zip(sizes, bounds, strict=True)}
        assert sum(sizes.values()) == len(self)

    @property
    def fingerprint(self) -> str | None:
        """Dividing one dataset into parts leaves it the same data."""
        first, *others = self.sources.values()
        return super().fingerprint if others else getattr(first, "fingerprint", None)


def parts_of(dataset: Any) -> Mapping[str, range]:
    """The examples of each named part. Most datasets have none."""
    return dataset.parts if isinstance(dataset, Parts) else {}


@dataclass(frozen=True, kw_only=True)
class PartsSampler(Sampler):
    """One pass in order, in which no batch spans two parts: a micro-batch gives one loss for all its examples."""

    parts: Sequence[range]

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [*(start for part in self.parts for start in part[:: self.batch_size]), self.size]

    @property
    def steps_per_epoch(self) -> int:
        return len(self._starts) - 1

    def examples_at(self, position: Position) -> list[int]:
        return list(range(position.offset, self._starts[bisect.bisect_right(self._starts, position.offset)]))

    def advanced(self, position: Position, steps: int) -> Position:
        return Position(position.epoch, self._starts[bisect.bisect_left(self._starts, position.offset) + steps])
