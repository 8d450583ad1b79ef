"""Divides a global batch among the ranks and into micro-batches. This affects speed and memory, never the result.

Every rank computes the same assignment from the examples' lengths, so no communication is needed.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MicroBatchLimits:
    """The most tokens and examples in one micro-batch. An example longer than `tokens` runs alone."""

    tokens: int
    examples: int | None = None
    packed: bool = False
    overhead_tokens: int = 0
    """The fixed cost of a micro-batch, in tokens. Saving more padding than this is worth another micro-batch."""
    min_micro_batches: int = 1
    """Pipeline stages can run concurrently only on different micro-batches."""


def assign_micro_batches(
    lengths: Sequence[int],
    ranks: int,
    limits: MicroBatchLimits,
    owners: Sequence[int] | None = None,
    longest_shared: int | None = None,
) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as indices into `lengths`. `owners` pins each example to a rank.

    An example longer than `longest_shared` runs alone. All ranks get equally many micro-batches, so that no collective
    is left waiting; some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    if owners is None:
        local_batches = _balance(longest_first, lengths, ranks)
    else:
        local_batches = [[index for index in longest_first if owners[index] == rank] for rank in range(ranks)]
    group = _pack if limits.packed else _pad
    by_rank = []
    for examples in local_batches:
        alone = [[index] for index in examples if longest_shared is not None and lengths[index] > longest_shared]
        by_rank.append(alone + group(examples[len(alone) :], lengths, limits))
    count = max(map(len, by_rank))
    return [_split_to(micro_batches, count) for micro_batches in by_rank]


def largest_micro_batch(by_rank: list[list[list[int]]], lengths: Sequence[int], limits: MicroBatchLimits) -> int:
    """Return the most tokens, padding included, in any micro-batch of this assignment."""
    groups = ([lengths[index] for index in members] for own in by_rank for members in own if members)
    return max(sum(group) if limits.packed else len(group) * max(group) for group in groups)


def _balance(longest_first: Sequence[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Give each example to whichever of `count` groups has the fewest tokens so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in longest_first:
        load, number = loads[0]
        groups[number].append(index)
        heapq.heapreplace(loads, (load + lengths[index], number))
    return groups


def _pack(longest_first: Sequence[int], lengths: Sequence[int], limits: MicroBatchLimits) -> list[list[int]]:
    """Return the fewest evenly filled packs that keep within the limits."""
    alone = [[index] for index in longest_first if lengths[index] >= limits.tokens]
    rest = longest_first[len(alone) :]
    if not rest:
        return alone
    max_examples = limits.examples or len(rest)
    count = max(math.ceil(sum(lengths[index] for index in rest) / limits.tokens), math.ceil(len(rest) / max_examples))
    count = max(count, min(limits.min_micro_batches - len(alone), len(rest)))
    while (packs := _fill(rest, lengths, count, limits.tokens, max_examples)) is None:
        count += 1
    return alone + packs


def _fill(
    longest_first: Sequence[int], lengths: Sequence[int], count: int, tokens: int, max_examples: int
) -> list[list[int]] | None:
    """Fill `count` packs evenly, or return None if the examples do not fit."""
    packs: list[list[int]] = [[] for _ in range(count)]
    open_packs = [(0, number) for number in range(count)]
    for index in longest_first:
        load, number = heapq.heappop(open_packs)
        if load + lengths[index] > tokens:
            return None
        packs[number].append(index)
        if len(packs[number]) < max_examples:
            heapq.heappush(open_packs, (load + lengths[index], number))
    return packs


def _pad(longest_first: Sequence[int], lengths: Sequence[int], limits: MicroBatchLimits) -> list[list[int]]:
    """Group the sorted examples into the padded micro-batches of least total cost, counting padding and overhead."""
    total = len(longest_first)
    cost = [0] * (total + 1)
    end_of = [total] * total
    for start in reversed(range(total)):
        length = max(lengths[longest_first[start]], 1)
        max_examples = min(limits.examples or total, max(limits.tokens // length, 1), total - start)
        # Among equal costs the most even split wins, so that the last example is not left alone.
        cost[start], _, end_of[start] = min(
            (limits.overhead_tokens + length * size + cost[start + size], abs(2 * size - (total - start)), start + size)
            for size in range(1, max_examples + 1)
        )
    micro_batches, start = [], 0
    while start < total:
        micro_batches.append(list(longest_first[start : end_of[start]]))
        start = end_of[start]
    return _split_to(micro_batches, min(limits.min_micro_batches, total))


def _split_to(micro_batches: list[list[int]], count: int) -> list[list[int]]:
    """Halve the largest micro-batches until there are `count`, since real work is better than a dummy batch."""
    while len(micro_batches) < count:
        largest = max(micro_batches, key=len, default=[])
        half = len(largest) // 2
        micro_batches.append(largest[len(largest) - half :])
        del largest[len(largest) - half :]
    return micro_batches
