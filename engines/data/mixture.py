"""Several sources of examples mixed by weight, with random access to any position.

Checkpoints store a position in this order, so the algorithm is part of their format and must never change.
"""

import bisect
import functools
import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

from engines.data.dataset import digest, total_tokens
from engines.data.sampler import Draw, Permutation, Position, Sampler
from engines.errors import UsageError
from engines.system.seeds import derive


class _Node(NamedTuple):
    weight: int
    number: int
    """A leaf's source. Other nodes are numbered after the sources, so that ties break in a fixed way."""
    children: "tuple[_Node, _Node] | None" = None


class Interleaving:
    """Says which source has each place of an endless sequence.

    The sources are the leaves of a Huffman tree. Each node deals its places to its two children as evenly as whole
    numbers allow, so a source's count over any run of places stays within a few of its share. No random number is
    needed, and no weight is too small to get its turn.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # As they were typed, so that 0.3 and 0.1 give the same order as 3 and 1.
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self.shares = tuple(float(weight / sum(exact)) for weight in exact)
        nodes = sorted(_Node(int(weight * scale), source) for source, weight in enumerate(exact))
        for number in range(len(exact), 2 * len(exact) - 1):
            lighter, heavier = heapq.heappop(nodes), heapq.heappop(nodes)
            heapq.heappush(nodes, _Node(lighter.weight + heavier.weight, number, (lighter, heavier)))
        self._root = nodes[0]

    def locate(self, place: int) -> tuple[int, int]:
        """Return the source at a place, and how many earlier places that source has."""
        node = self._root
        while node.children is not None:
            lighter, heavier = node.children
            before, after = _lighter_count(node, place), _lighter_count(node, place + 1)
            node, place = (lighter, before) if after > before else (heavier, place - before)
        return node.number, place

    def counts(self, places: int) -> list[int]:
        """Return how many of the first `places` places each source has."""
        counts, pending = [0] * len(self.shares), [(self._root, places)]
        while pending:
            node, count = pending.pop()
            if node.children is None:
                counts[node.number] = count
            else:
                lighter = _lighter_count(node, count)
                pending += zip(node.children, (lighter, count - lighter), strict=True)
        return counts


def _lighter_count(node: _Node, places: int) -> int:
    """How many of a node's first places go to its lighter child: that child's share of them, rounded."""
    assert node.children is not None
    return (2 * places * node.children[0].weight + node.weight) // (2 * node.weight)


class Mixture:
    """Named sources, and their shares of the examples. With no weights, every example comes once in an epoch.

    The sources are all map-style datasets, or all streams. As a dataset, a mixture is its sources end to end.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Sequence[float] | None = None) -> None:
        self.sources, self.weights = dict(sources), weights
        if weights is not None and (len(weights) != len(sources) or not all(0 < w < math.inf for w in weights)):
            raise UsageError(f"a mixture of {len(sources)} sources needs as many weights above 0, not {weights}.")
        self._datasets = list(sources.values())

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        if empty := [name for name, dataset in self.sources.items() if not len(dataset)]:
            raise UsageError(f"{empty[0]} has no examples, so it cannot be mixed with the others.")
        return tuple(map(len, self._datasets))

    @functools.cached_property
    def starts(self) -> list[int]:
        """The index of each source's first example, and then the number of all examples."""
        return list(accumulate(self.sizes, initial=0))

    @functools.cached_property
    def interleaving(self) -> Interleaving:
        return Interleaving(self.weights or self.sizes)

    @property
    def shares(self) -> tuple[float, ...]:
        return self.interleaving.shares

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        return _EndToEnd(self._datasets, self.starts)[index]

    @property
    def lengths(self) -> "_EndToEnd | None":
        lengths = self._of_all("lengths")
        return lengths and _EndToEnd(lengths, self.starts)

    @property
    def total_tokens(self) -> int | None:
        totals = [tokens for dataset in self._datasets if (tokens := total_tokens(dataset)) is not None]
        return sum(totals) if len(totals) == len(self._datasets) else None

    @property
    def fingerprint(self) -> str | None:
        """It leaves out the weights, which change the order and not the examples."""
        fingerprints = self._of_all("fingerprint")
        return fingerprints and digest(fingerprints)

    @property
    def max_length(self) -> int | None:
        limits = self._of_all("max_length")
        return limits and max(limits)

    @property
    def classes(self) -> Sequence[str] | None:
        return getattr(self._datasets[0], "classes", None)

    def _of_all(self, name: str) -> Any:
        """Return a list of every source's attribute, or None if any of them lacks it."""
        values = [getattr(dataset, name, None) for dataset in self._datasets]
        return None if any(value is None for value in values) else values


def sources_of(dataset: Any) -> list[Any]:
    """Return the datasets whose examples, end to end, are this one's. Unless it is a mixture, that is itself."""
    if not isinstance(dataset, Mixture):
        return [dataset]
    return [source for part in dataset.sources.values() for source in sources_of(part)]


@dataclass(frozen=True)
class _EndToEnd:
    parts: Sequence[Any]
    starts: Sequence[int]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part][index - self.starts[part]]


@dataclass(frozen=True, kw_only=True)
class MixtureSampler(Sampler):
    """An epoch has as many places as the sources have examples. Each source has its own order and its own epochs."""

    interleaving: Interleaving
    starts: Sequence[int]

    def examples_at(self, position: Position) -> list[int]:
        return [draw.example for draw in self.draws_at(position)]

    def draws_at(self, position: Position) -> list[Draw]:
        first, draws = position.epoch * self.size + position.offset, []
        for slot in range(min(self.batch_size, self.size - position.offset)):
            source, earlier = self.interleaving.locate(first + slot)
            start, end = self.starts[source : source + 2]
            epoch, index = divmod(earlier, end - start)
            if self.shuffle:
                index = _permutation(end - start, self.seed, source, epoch)[index]
            draws.append(Draw(slot, start + index, epoch, source))
        return draws


@functools.lru_cache(maxsize=1024)
def _permutation(size: int, seed: int, source: int, epoch: int) -> Permutation:
    return Permutation(size, derive(seed, "source", source), epoch)
