"""The device mesh: how the ranks are arranged for data, tensor and pipeline parallelism."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from engines.distributed.world import World, device_group
from engines.errors import UsageError
from engines.settings import DEFAULT_DDP_TIMEOUT, Settings

# Each machine has its own command line. If these settings differed, ranks would wait for messages that never come.
_MUST_MATCH = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "pipeline_layers",
    "profile",
    "profile_steps",
    "activation_compression",
    "forward_bits",
    "backward_bits",
    "compression_warmup_epochs",
    "compression_memory_bits",
)


@dataclass(frozen=True)
class Mesh:
    """The ranks as a (pipeline, data, tensor) grid. A replica is one data parallel copy of the model.

    The tensor parallel rank varies fastest and the pipeline stage slowest. Neighbouring ranks share a machine, so a
    slow network then lies between stages, where the traffic is lowest.
    """

    world: World
    tp_size: int = 1
    pp_size: int = 1
    timeout_seconds: int = DEFAULT_DDP_TIMEOUT

    @classmethod
    def of(cls, settings: Settings, world: World) -> "Mesh":
        """Collective. Build the mesh that the settings ask for, and check that it fits the number of ranks."""
        by_rank = world.gather({name: getattr(settings, name) for name in _MUST_MATCH})
        for rank, values in enumerate(by_rank):
            if differing := [name for name in _MUST_MATCH if values[name] != by_rank[0][name]]:
                raise UsageError(
                    f"--{differing[0]} is not the same on rank {rank} as on rank 0. Give all ranks the same."
                )
        tp_size, pp_size = settings.tensor_parallel_size, settings.pipeline_parallel_size
        if tp_size > 1 and pp_size > 1:
            raise UsageError(
                "--tensor_parallel_size and --pipeline_parallel_size do not combine. Keep the first within a machine, "
                "or the second across machines."
            )
        replica_size = tp_size * pp_size
        if world.size % replica_size:
            flag = "tensor" if tp_size > 1 else "pipeline"
            raise UsageError(
                f"--{flag}_parallel_size {replica_size} needs {replica_size} ranks, or a multiple of that, but this "
                f"run has {world.size}. {_how_to_launch(replica_size, world)}"
            )
        return cls(world, tp_size, pp_size, settings.ddp_timeout)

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
        """Whether this is the one rank of its replica whose losses and counts go into the all-reduce."""
        return self.tp_rank == 0 and self.pp_rank == self.pp_size - 1

    def rank_of(self, *, stage: int | None = None, replica: int | None = None) -> int:
        """Return the rank at this rank's mesh coordinates, but for the `stage` or `replica` that is given."""
        stage = self.pp_rank if stage is None else stage
        replica = self.dp_rank if replica is None else replica
        return int(self._ranks[stage, replica, self.tp_rank])

    def dp_group(self) -> Any:
        """Collective. Return the data parallel group: the ranks that hold the same part of the model as this one."""
        return self._group(self._ranks, 1)

    def tp_group(self) -> Any:
        """Collective. Return the tensor parallel group: the ranks across which this one's layers are partitioned."""
        return self._group(self._ranks, 2)

    def pp_group(self, stages: tuple[int, ...]) -> Any:
        """Collective. Return the group of these pipeline stages in this rank's replica, or None on any other stage."""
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
