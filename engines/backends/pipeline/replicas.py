"""What a stage's replicas tell each other after a step's passes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.distributed.world import peers_alive
from engines.storage import shards

_BUCKET_BYTES = 50_000_000


def all_reduce(gradients: Sequence[Tensor], group: Any) -> None:
    _in_buckets(gradients, lambda flat: dist.all_reduce(flat, group=group))


def broadcast(parameters: Sequence[Tensor], source: int, group: Any) -> None:
    _in_buckets(parameters, lambda flat: dist.broadcast(flat, source, group=group))


def owners(parameters: Mapping[str, nn.Parameter], replicas: int) -> dict[str, int]:
    """ZeRO-1, by whole parameters: the replica that keeps each one's optimizer state, and updates it."""
    loads, owner_of = [0] * replicas, {}
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        owner_of[name] = loads.index(min(loads))
        loads[owner_of[name]] += parameters[name].numel()
    return owner_of


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in shards.group_by_size(((tensor, tensor.nbytes) for tensor in tensors), _BUCKET_BYTES):
        flat = torch.cat([tensor.flatten() for tensor in bucket]) if len(bucket) > 1 else bucket[0]
        with peers_alive():
            collective(flat)
        if len(bucket) > 1:
            for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(values.view_as(tensor))
