"""Attention over a row of which each rank holds a slice, by DeepSpeed-Ulysses (arXiv 2309.14509).

An all-to-all trades a slice of the tokens, with all heads, for all tokens, with a share of the heads. Each rank then
attends as a single device would, and a second all-to-all trades the result back. Ulysses needs slices and shares of
equal size, so both are padded for it here.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive
from engines.kernels.attention.deepspeed_adapter import all_to_all
from engines.kernels.attention.packed import Kernel

_TOKENS, _HEADS = 0, 1


class SequenceGroup:
    """The ranks that share each micro-batch. All is collective, and DeepSpeed must have joined the process group."""

    def __init__(self, mesh: Mesh) -> None:
        self.rank, self.size, self._group = mesh.sp_rank, mesh.sp_size, mesh.sp_group()

    def sum(self, term: Tensor) -> Tensor:
        """Return the sum of the ranks' terms. Every rank must compute the same loss from it."""
        total = term.clone()
        # Unseen by autograd, since the sum's gradient is each term's.
        with peers_alive():
            dist.all_reduce(total.detach(), group=self._group)
        return total

    # Traced, DeepSpeed's all-to-all would fill a buffer unseen, and so have a gradient of zero.
    @torch.compiler.disable
    def attend(
        self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *, tokens: int
    ) -> Tensor:
        """Return this rank's slice of what `kernel` gives for the row, which has `tokens` without its padding."""
        shares = share_heads(query.shape[_HEADS], key.shape[_HEADS], self.size)
        length = slice_length(tokens, self.size)

        def own_heads(states: Tensor, heads: tuple[int, ...]) -> Tensor:
            states = _resized(_heads(states, heads), length)
            return _resized(all_to_all(states, self._group, scatter=_HEADS, gather=_TOKENS), tokens)

        own = own_heads(query, shares.queries), own_heads(key, shares.keys), own_heads(value, shares.keys)
        output = _resized(shares.attend(self.rank, kernel, *own, sinks), length * self.size)
        output = all_to_all(output, self._group, scatter=_TOKENS, gather=_HEADS)
        return _resized(_heads(output, shares.outputs), len(query))


def slice_length(tokens: int, ranks: int) -> int:
    """Return how many of a row's tokens each rank holds. The last slices are filled up with padding."""
    return math.ceil(tokens / ranks)


@dataclass(frozen=True)
class HeadShares:
    """The ranks' equal shares of the heads, end to end. A key head is in each share that has a query head of it."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    outputs: tuple[int, ...]
    """Where each query head is in `queries`. The other places are padding, whose output is dropped."""
    calls: tuple[tuple[tuple[int, int], ...], ...]
    """For each rank, the numbers of query heads and of key heads in each of its calls of the kernel."""

    @property
    def queries_per_rank(self) -> int:
        return len(self.queries) // len(self.calls)

    @property
    def keys_per_rank(self) -> int:
        return len(self.keys) // len(self.calls)

    def attend(
        self, rank: int, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Apply `kernel` to a rank's share. `sinks` are those of all heads."""
        if sinks is not None:
            sinks = _heads(sinks[None], self.queries).view(-1, self.queries_per_rank)[rank]
        query_counts, key_counts = zip(*self.calls[rank], strict=True)
        own_sinks = [None] * len(query_counts) if sinks is None else sinks.split(query_counts)
        parts = _split(query, query_counts), _split(key, key_counts), _split(value, key_counts), own_sinks
        outputs = [kernel(*arguments) for arguments in zip(*parts, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=_HEADS)


@functools.cache
def share_heads(query_heads: int, key_heads: int, ranks: int) -> HeadShares:
    """Deal out the query heads in order. A share that falls short is padded with repeats of the last head."""
    # Dealing within blocks of whole key heads keeps a share from spanning two key heads where one will do.
    blocks, size, group = math.gcd(key_heads, ranks), math.ceil(query_heads / ranks), query_heads // key_heads
    block, places = query_heads // blocks, size * ranks // blocks
    queries = [first + min(place, block - 1) for first in range(0, query_heads, block) for place in range(places)]
    groups = [Counter(head // group for head in queries[rank * size : (rank + 1) * size]) for rank in range(ranks)]
    keys_per_rank = max(map(len, groups))
    keys = [min(min(own) + place, max(own)) for own in groups for place in range(keys_per_rank)]
    outputs = map(queries.index, range(query_heads))
    return HeadShares(tuple(queries), tuple(keys), tuple(outputs), tuple(_calls(own.values()) for own in groups))


def _calls(groups: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """A kernel needs the same number of query heads for each key head, so each run of such groups is a call."""
    runs = [list(run) for _, run in groupby(groups)]
    return tuple((sum(run), len(run)) for run in runs)


def _heads(states: Tensor, indices: tuple[int, ...]) -> Tensor:
    """On a GPU, `index_select` would add up a repeated head's gradients in no fixed order."""
    if indices == tuple(range(states.shape[_HEADS])):
        return states
    heads = states.unbind(_HEADS)
    return torch.stack([heads[index] for index in indices], dim=_HEADS)


def _split(states: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    """Split off the first heads. Any others are padding."""
    if counts[0] == states.shape[_HEADS]:
        return [states]
    return states.split([*counts, states.shape[_HEADS] - sum(counts)], dim=_HEADS)[:-1]


def _resized(states: Tensor, tokens: int) -> Tensor:
    """Truncate to that many tokens, or pad with zeros."""
    if len(states) == tokens:
        return states
    if len(states) > tokens:
        return states[:tokens]
    return torch.cat([states, states.new_zeros(tokens - len(states), *states.shape[1:])])
