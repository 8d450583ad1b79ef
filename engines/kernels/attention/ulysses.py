"""Attention over a row of which each rank holds a slice, by DeepSpeed-Ulysses (arXiv 2309.14509).

An all-to-all trades a slice of the tokens, with all heads, for all tokens, with a share of the heads. Each rank then
attends as a single device would, and a second all-to-all trades the result back. Ulysses needs slices and shares of
equal size, so both are padded for it here.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive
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
        # DeepSpeed takes seconds to import, and only its users should wait for that.
        from deepspeed.sequence.layer import DistributedAttention

        shares = share_heads(query.shape[_HEADS], key.shape[_HEADS], self.size)
        length = slice_length(tokens, self.size)
        if sinks is not None:
            sinks = shares.pad_queries(sinks[None]).view(self.size, -1)[self.rank]

        def attend_with_own_heads(*batches: Tensor) -> Tensor:
            q, k, v = (_resized(batch.squeeze(0), _TOKENS, tokens) for batch in batches)
            return _resized(kernel(q, k, v, sinks), _TOKENS, length * self.size)[None]

        states = shares.pad_queries(query), shares.pad_keys(key), shares.pad_keys(value)
        ulysses = DistributedAttention(attend_with_own_heads, self._group, scatter_idx=2, gather_idx=1)
        output = ulysses(*(_resized(each, _TOKENS, length)[None] for each in states), batch_dim_idx=0)
        return _resized(shares.unpad_queries(output.squeeze(0)), _TOKENS, len(query))


def slice_length(tokens: int, ranks: int) -> int:
    """Return how many of a row's tokens each rank holds. The last slices are filled up with padding."""
    return math.ceil(tokens / ranks)


@dataclass(frozen=True)
class HeadShares:
    """Equal shares of the heads, in which each query head is on the same rank as its key head.

    Each key head is repeated `copies` times, and its query heads are dealt out to the copies. Heads of zeros fill the
    gaps. They attend like any other, and their output is dropped.
    """

    query_heads: int
    key_heads: int
    ranks: int
    copies: int

    @property
    def keys_per_rank(self) -> int:
        return math.ceil(self.key_heads * self.copies / self.ranks)

    @property
    def queries_per_rank(self) -> int:
        return self.keys_per_rank * self._queries_per_copy

    def pad_keys(self, states: Tensor) -> Tensor:
        if self.copies > 1:
            states = states.repeat_interleave(self.copies, dim=_HEADS)
        return _resized(states, _HEADS, self.keys_per_rank * self.ranks)

    def pad_queries(self, states: Tensor) -> Tensor:
        states = self._with_queries_per_key(states, self.copies * self._queries_per_copy)
        return _resized(states, _HEADS, self.queries_per_rank * self.ranks)

    def unpad_queries(self, states: Tensor) -> Tensor:
        states = _resized(states, _HEADS, self.key_heads * self.copies * self._queries_per_copy)
        return self._with_queries_per_key(states, self.query_heads // self.key_heads)

    @property
    def _queries_per_copy(self) -> int:
        return math.ceil(self.query_heads / (self.key_heads * self.copies))

    def _with_queries_per_key(self, states: Tensor, count: int) -> Tensor:
        by_key = states.unflatten(_HEADS, (self.key_heads, -1))
        return _resized(by_key, _HEADS + 1, count).flatten(_HEADS, _HEADS + 1)


@functools.cache
def share_heads(query_heads: int, key_heads: int, ranks: int) -> HeadShares:
    """Return the shares that take the least memory and traffic; and among those, the least computation."""
    candidates = (
        HeadShares(query_heads, key_heads, ranks, copies) for copies in range(1, query_heads // key_heads + 1)
    )
    return min(candidates, key=lambda each: (each.queries_per_rank + each.keys_per_rank, each.queries_per_rank))


def _resized(states: Tensor, dimension: int, size: int) -> Tensor:
    """Truncate a dimension to `size`, or pad it with zeros."""
    missing = size - states.shape[dimension]
    if missing == 0:
        return states
    if missing < 0:
        return states.narrow(dimension, 0, size)
    shape = [*states.shape[:dimension], missing, *states.shape[dimension + 1 :]]
    return torch.cat([states, states.new_zeros(shape)], dim=dimension)
