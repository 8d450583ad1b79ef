"""Which ranks share one copy of the model, and which hold the same part of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from engines.distributed.world import World, device_group
from engines.errors import UsageError
from engines.settings import DEFAULT_DDP_TIMEOUT, Settings

# Each machine has a command line of its own. With these unequal, ranks would wait for messages that never come.
_IN_STEP = (
    *("tensor_parallel_size", "pipeline_parallel_size", "pipeline_layers", "profile", "profile_steps"),
    *(
        "activation_compression",
        "forward_bits",
        "backward_bits",
        "compression_warmup_epochs",
        "compression_memory_bits",
    ),
)


@dataclass(frozen=True)
class Mesh:
    """A *replica* is one copy of the model. It is cut into `stages` by layers, or into `shards` within each layer.

    Ranks are numbered by shard first and by stage last. Neighbouring ranks share a machine, so a slow network then
    lies between stages, where the least crosses.
    """

    world: World
    tp_size: int = 1
    pp_size: int = 1
    timeout_seconds: int = DEFAULT_DDP_TIMEOUT

    @classmethod
    def of(cls, settings: Settings, world: World) -> "Mesh":
        """Collective."""
        for rank, theirs in enumerate(everyones := world.gather({name: getattr(settings, name) for name in _IN_STEP})):
            if differing := [name for name in _IN_STEP if theirs[name] != everyones[0][name]]:
                raise UsageError(
                    f"--{differing[0]} is not the same on rank {rank} as on rank 0. Give all ranks the same."
                )
        shards, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
        if shards > 1 and stages > 1:
            raise UsageError(
                "--tensor_parallel_size and --pipeline_parallel_size do not combine. Keep the first within a machine, "
                "or the second across machines."
            )
        if world.size % (width := shards * stages):
            flag = "tensor" if shards > 1 else "pipeline"
            raise UsageError(
                f"--{flag}_parallel_size {width} needs {width} ranks, or a multiple of that, but this run has "
                f"{world.size}. {_how_to_launch(width, world)}"
            )
        return cls(world, shards, stages, settings.ddp_timeout)

    @property
    def dp_size(self) -> int:
        return self.world.size // (self.tp_size * self.pp_size)

    @property
    def dp_rank(self) -> int:
        return self.world.rank // self.tp_size % self.dp_size

    @property
    def tp_rank(self) -> int:
        return self.world.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.world.rank // (self.tp_size * self.dp_size)

    @property
    def reports_loss(self) -> bool:
        """Of the ranks that see the same examples, this is the one whose losses and counts are added up."""
        return self.tp_rank == 0 and self.pp_rank == self.pp_size - 1

    def rank_of(self, *, stage: int | None = None, replica: int | None = None) -> int:
        """The rank that differs from this one in nothing but what is named."""
        stage, replica = self.pp_rank if stage is None else stage, self.dp_rank if replica is None else replica
        return int(self._ranks[stage, replica, self.tp_rank])

    def dp_group(self) -> Any:
        """Collective. The process group of the ranks that hold the same part of the model as this one."""
        return self._group(self._ranks, 1)

    def tp_group(self) -> Any:
        """Collective. The process group of the ranks that share this one's layers."""
        return self._group(self._ranks, 2)

    def pp_group(self, stages: tuple[int, ...]) -> Any:
        """Collective. The process group of these stages of this rank's replica; None on any other stage."""
        return self._group(self._ranks[list(stages)], 0)

    @property
    def _ranks(self) -> np.ndarray:
        return np.arange(self.world.size).reshape(self.pp_size, self.dp_size, self.tp_size)

    def _group(self, ranks: np.ndarray, axis: int) -> Any:
        return device_group(np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist(), self.timeout_seconds)


def _how_to_launch(ranks: int, world: World) -> str:
    if world.device.type == "cuda" and torch.cuda.device_count() < ranks:
        return (
            f"Each rank needs a GPU of its own, and this process sees {torch.cuda.device_count()}. Launch it on "
            f"{ranks} GPUs, or leave the flag out."
        )
    return f"Launch it with, say, `torchrun --nproc_per_node {ranks}`."
