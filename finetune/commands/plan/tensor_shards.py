"""A meta model as one tensor parallel rank holds it."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from engines.backends.tensor_parallel.sharding import Sharder, ShardGroup
from engines.backends.tensor_parallel.strategy import checked_tensor_plan
from engines.config.run_config import RunConfig


class _FirstShard(ShardGroup):
    """Its collectives allocate what real ones do, and there are no values to send."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size

    def all_reduce(self, tensor: Tensor, what: str) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor, what: str) -> Tensor:
        return torch.cat([tensor.new_empty(tensor.shape) for _ in range(self.size)], dim=-1)


class _SharderWithoutValues(Sharder):
    def _choose_generator(self, device: torch.device, *, is_own: bool) -> None:
        """A fake tensor has no value to seed a generator with."""


def shard(model: nn.Module, run_config: RunConfig) -> None:
    """Shard the model in place, and for good. Raises the error that a run would, if it cannot be sharded."""
    if run_config.mesh.tp_size > 1:
        plan = checked_tensor_plan(model, run_config)
        _SharderWithoutValues(_FirstShard(run_config.mesh.tp_size), ExitStack()).shard(plan)
