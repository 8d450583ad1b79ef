"""ZeRO-2's gradient in fp32, added up in place over a step and reduced once.

DeepSpeed copies each micro-batch's gradient into a bucket, reduces it, copies the rank's share out, adds that to the
sum so far, and at the end copies the sum into one piece. Here the gradient is in one piece from the start.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from engines.backends import deepspeed_adapter
from engines.grid import Grid
from engines.reporting.timeline import Timeline
from engines.world import peers_alive


def is_affordable(engine: Any, parameters: Sequence[Tensor], grid: Grid) -> bool:
    """The other ranks' shares must fit in the buckets that this saves: so on one rank, or with adapters."""
    if engine.zero_optimization_stage() != 2 or engine.zero_offload_optimizer() is not None:
        return False
    size = sum(parameter.numel() for parameter in parameters)
    buckets = 2 if engine.zero_overlap_comm() else 1
    return size - size // grid.replicas <= buckets * engine.zero_reduce_bucket_size()


class FlatGradient:
    """`groups` are the optimizer's parameters, which DeepSpeed has made views of one buffer for each group."""

    def __init__(self, engine: Any, groups: Sequence[Sequence[Tensor]], grid: Grid) -> None:
        self._engine = engine
        self._replicas = grid.across_replicas() if grid.replicas > 1 else None
        self._flats = [first.new_empty(first.untyped_storage().nbytes() // first.itemsize) for first, *_ in groups]
        self._views = [
            (parameter, flat.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset()))
            for group, flat in zip(groups, self._flats, strict=True)
            for parameter in group
        ]
        self._hand_over = deepspeed_adapter.gradient_setter(engine, self._flats, grid.replica)

    @contextmanager
    def collecting(self, timeline: Timeline) -> Iterator[None]:
        """Around a step's passes. Afterwards the engine has its share of their sum over the replicas."""
        for flat in self._flats:
            flat.zero_()
        for parameter, view in self._views:
            parameter.grad = view
        with deepspeed_adapter.not_reducing(self._engine):
            yield
        for parameter, view in self._views:
            # A caller's hook may have put another tensor in its place.
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not view:
                view.copy_(parameter.grad.detach())
        for flat in self._flats if self._replicas is not None else ():
            with timeline.span("send", "add up the replicas' gradients"), peers_alive():
                dist.all_reduce(flat, group=self._replicas)
        self._hand_over()
