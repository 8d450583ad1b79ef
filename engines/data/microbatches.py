"""Sharing one step's examples among ranks and forward passes. It decides speed and memory, never the result.

Every rank computes the whole plan from the examples' lengths, so they agree without a message.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MicroBatchLimits:
    """What one forward pass may hold. An example longer than `tokens` runs alone."""

    tokens: int
    examples: int | None = None
    packed: bool = False
    overhead_tokens: int = 0
    """What a forward pass costs beyond its tokens, in tokens: more padding than this is worth another pass."""
    min_micro_batches: int = 1
    """Stages can work at the same time only on different micro-batches."""


def assign_micro_batches(
    lengths: Sequence[int],
    ranks: int,
    limits: MicroBatchLimits,
    owners: Sequence[int] | None = None,
    longest_shared: int | None = None,
) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `lengths`. `owners` pins each example to a rank.

    An example longer than `longest_shared` runs alone. All ranks get equally many micro-batches, so that no collective
    is left waiting; some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    if owners is None:
        shares = _balance(longest_first, lengths, ranks)
    else:
        shares = [[index for index in longest_first if owners[index] == rank] for rank in range(ranks)]
    group = _pack if limits.packed else _pad
    plans = []
    for examples in shares:
        alone = [[index] for index in examples if longest_shared is not None and lengths[index] > longest_shared]
        plans.append(alone + group(examples[len(alone) :], lengths, limits))
    count = max(map(len, plans))
    return [_split_to(plan, count) for plan in plans]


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
    """The fewest evenly filled packs that keep to the limits."""
    alone = [[index] for index in longest_first if lengths[index] >= limits.tokens]
    rest = longest_first[len(alone) :]
    if not rest:
        return alone
    most = limits.examples or len(rest)
    count = max(math.ceil(sum(lengths[index] for index in rest) / limits.tokens), math.ceil(len(rest) / most))
    count = max(count, min(limits.min_micro_batches - len(alone), len(rest)))
    while (packs := _fill(rest, lengths, count, limits.tokens, most)) is None:
        count += 1
    return alone + packs


def _fill(
    longest_first: Sequence[int], lengths: Sequence[int], count: int, tokens: int, most: int
) -> list[list[int]] | None:
    packs: list[list[int]] = [[] for _ in range(count)]
    with_room = [(0, number) for number in range(count)]
    for index in longest_first:
        load, number = heapq.heappop(with_room)
        if load + lengths[index] > tokens:
            return None
        packs[number].append(index)
        if len(packs[number]) < most:
            heapq.heappush(with_room, (load + lengths[index], number))
    return packs


def _pad(longest_first: Sequence[int], lengths: Sequence[int], limits: MicroBatchLimits) -> list[list[int]]:
    """Cut the sorted examples into the runs that cost the least, counting padding and the passes themselves."""
    total = len(longest_first)
    cost = [0] * (total + 1)
    end_of = [total] * total
    for start in reversed(range(total)):
        width = max(lengths[longest_first[start]], 1)
        most = min(limits.examples or total, max(limits.tokens // width, 1), total - start)
        # Among equal costs the most even cut wins, so that a remainder is not left as a run of one.
        cost[start], _, end_of[start] = min(
            (limits.overhead_tokens + width * size + cost[start + size], abs(2 * size - (total - start)), start + size)
            for size in range(1, most + 1)
        )
    runs, start = [], 0
    while start < total:
        runs.append(list(longest_first[start : end_of[start]]))
        start = end_of[start]
    return _split_to(runs, min(limits.min_micro_batches, total))


def _split_to(plan: list[list[int]], count: int) -> list[list[int]]:
    """Halve the largest micro-batches until there are `count`: real work is better than a pass of no weight."""
    while len(plan) < count:
        largest = max(plan, key=len, default=[])
        half = len(largest) // 2
        plan.append(largest[len(largest) - half :])
        del largest[len(largest) - half :]
    return plan
