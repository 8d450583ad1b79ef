"""DeepSpeed-Ulysses's differentiable all-to-all, whose name is private. Any run with slices fails if it changes.

The public `DistributedAttention` takes queries, keys and values at once, so their padded copies would outlive their
exchange, and set the peak of a block's memory.
"""

from typing import Any

from torch import Tensor


def all_to_all(states: Tensor, group: Any, *, scatter: int, gather: int) -> Tensor:
    """Collective. Divide one dimension of (tokens, heads, head size) among the ranks, and join the other."""
    # DeepSpeed takes seconds to import, and only its users should wait for that.
    from deepspeed.sequence.layer import _SeqAllToAll

    batch_dimension = 0
    return _SeqAllToAll.apply(group, states[None], scatter + 1, gather + 1, batch_dimension).squeeze(0)
