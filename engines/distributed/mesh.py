"""The device mesh: how the ranks are arranged for data, tensor, pipeline and sequence parallelism."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from engines.distributed.world import World, device_group
from engines.errors import UsageError
from engines.settings import DEFAULT_DDP_TIMEOUT, PARALLEL_SIZES, Settings

# Each machine has its own command line. If these settings differed, ranks would wait for messages that never come.
_MUST_MATCH = (
    *PARALLEL_SIZES,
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
    """The ranks as a (pipeline, data, sequence, tensor) grid. A replica is the ranks that run the same examples.

    The tensor parallel rank varies fastest and the pipeline stage slowest. Neighbouring ranks share a machine, so a
    slow network then lies between stages, where the traffic is lowest.
    """

    world: World
    tp_size: int = 1
    pp_size: int = 1
    timeout_seconds: int = DEFAULT_DDP_TIMEOUT
    sp_size: int = 1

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
        sp_size, flags = settings.sequence_parallel_size, [name for name in PARALLEL_SIZES if by_rank[0][name] > 1]
        if len(flags) > 1:
            raise UsageError(
                f"--sequence_parallel_size and --{flags[0]} do not combine. Keep the first, and shard the model with "
                "--deepspeed zero3."
            )
        replica_size = tp_size * pp_size * sp_size
        if world.size % replica_size:
            raise UsageError(
                f"--{flags[0]} {replica_size} needs {replica_size} ranks, or a multiple of that, but this "
                f"run has {world.size}. {_how_to_launch(replica_size, world)}"
            )
        return cls(world, tp_size, pp_size, settings.ddp_timeout, sp_size)

    @property
    def dp_size(self) -> int:
        return self.dp_sp_size // self.sp_size

    @property
    def dp_rank(self) -> int:
        return self.dp_sp_rank // self.sp_size

    @property
    def sp_rank(self) -> int:
        return self.dp_sp_rank % self.sp_size

    @property
    def dp_sp_size(self) -> int:
        """How many ranks train the same weights on different tokens. DDP sums over them, and ZeRO shards over them."""
        return self.world.size // (self.tp_size * self.pp_size)

    @property
    def dp_sp_rank(self) -> int:
        return self.world.rank // self.tp_size % self.dp_sp_size

    @property
    def tp_rank(self) -> int:
        return self.world.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.world.rank // (self.tp_size * self.dp_sp_size)

    @property
    def reports_loss(self) -> bool:
        """Whether this is the one rank of its replica whose losses and counts go into the all-reduce."""
        return self.tp_rank == 0 and self.sp_rank == 0 and self.pp_rank == self.pp_size - 1

    def rank_of(self, *, stage: int | None = None, replica: int | None = None) -> int:
        """Return the rank at this rank's mesh coordinates, but for the `stage` or `replica` that is given."""
        stage = self.pp_rank if stage is None else stage
        replica = self.dp_rank if replica is None else replica
        return int(self._ranks[stage, replica, self.sp_rank, self.tp_rank])

    def dp_group(self) -> Any:
        """Collective. Return the data parallel group: the ranks that have this one's place in each replica."""
        return self._group(self._ranks, 1)

    def sp_group(self) -> Any:
        """Collective. Return the sequence parallel group: the ranks that share this one's micro-batches."""
        return self._group(self._ranks, 2)

    def dp_sp_group(self) -> Any:
        """Collective. Return the group of the ranks that hold the same part of the model as this one."""
        return self._group(self._ranks.reshape(self.pp_size, self.dp_sp_size, self.tp_size), 1)

    def tp_group(self) -> Any:
        """Collective. Return the tensor parallel group: the ranks across which this one's layers are partitioned."""
        return self._group(self._ranks, 3)

    def pp_group(self, stages: tuple[int, ...]) -> Any:
        """Collective. Return the group of these pipeline stages in this rank's replica, or None on any other stage."""
        return self._group(self._ranks[list(stages)], 0)

    @property
    def _ranks(self) -> np.ndarray:
        return np.arange(self.world.size).reshape(self.pp_size, self.dp_size, self.sp_size, self.tp_size)

    def _group(self, ranks: np.ndarray, axis: int) -> Any:
        return device_group(np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist(), self.timeout_seconds)


def _how_to_launch(ranks: int, world: World) -> str:
    if world.device.type == "cuda" and torch.cuda.device_count() < ranks:
        return (
            f"Each rank needs a GPU of its own, and this process sees {torch.cuda.device_count()}. Launch it on "
            f"{ranks} GPUs, or leave the flag out."
        )
    return f"Launch it with, say, `torchrun --nproc_per_node {ranks}`."
