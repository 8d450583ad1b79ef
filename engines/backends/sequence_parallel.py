"""Sequence parallelism: each rank of a replica runs all layers on a slice of every micro-batch's tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from engines.backends.base import Backend, MakeOptimizer, Scored, Step
from engines.backends.data_parallel import DataParallelStrategy
from engines.backends.slices import FlatParam, LocalSlice
from engines.backends.strategy import MakeBackend
from engines.config.run_config import RunConfig
from engines.data.loader import Loader, MicroBatch
from engines.distributed.mesh import Mesh
from engines.errors import UsageError
from engines.kernels.attention.ulysses import SequenceGroup
from engines.models.source import ModelHandle
from engines.objectives.base import Objective
from engines.objectives.causal_lm.objective import CausalLM


class SequenceParallelStrategy(DataParallelStrategy):
    """Places the model as data parallelism does. The objective checks that the model can run on slices."""

    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        # DeepSpeed takes seconds to import, and only its users should wait for that.
        from engines.backends.zero import deepspeed_adapter

        make_inner = super().backend_factory(handle, run_config, loader)
        # Ulysses communicates through DeepSpeed, also under DDP.
        deepspeed_adapter.join(run_config.world)

        def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
            if not isinstance(objective, CausalLM):
                raise UsageError(
                    "--sequence_parallel_size is only for the clm and dpo jobs, whose losses are made of next tokens. "
                    "Leave it out, and for long texts try --gradient_checkpointing."
                )
            return SequenceParallelBackend(handle, objective, run_config.mesh, lambda: make_inner(objective, optimizer))

        return make

    def layout(self, run_config: RunConfig) -> str:
        return f"{super().layout(run_config)} ({run_config.mesh.sp_size} sequence slices)"


class SequenceParallelBackend(Backend):
    """Has DDP or ZeRO run this rank's slices as if they were micro-batches, and sum the gradient over all ranks."""

    def __init__(self, handle: ModelHandle, objective: CausalLM, mesh: Mesh, make_inner: Callable[[], Backend]) -> None:
        super().__init__(handle, mesh)
        self._objective, self._group, self._inner = objective, SequenceGroup(mesh), make_inner()
        self._inner.timeline = self.timeline
        if hasattr(self._inner, "optimizer"):
            self.optimizer = self._inner.optimizer

    def accumulate(self, step: Step) -> list[Scored]:
        scored = self._inner.accumulate(replace(step, micro_batches=self._slices(step.micro_batches)))
        return self._reported(step.micro_batches, scored)

    def update(self, divisor: float) -> float:
        return self._inner.update(divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        return self._reported(micro_batches, self._inner.infer(self._slices(micro_batches)))

    def flat_params(self) -> list[FlatParam]:
        return self._inner.flat_params()

    @property
    def rank_name(self) -> str:
        return f"{super().rank_name}, slice {self.mesh.sp_rank}"

    def local_slice(self, name: str) -> LocalSlice | None:
        return self._inner.local_slice(name)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._inner.load(tensors)

    def close(self) -> None:
        self._inner.close()

    def _slices(self, micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        slices = list(map(self._slice, micro_batches))
        # A copy to the GPU is asynchronous only from pinned memory.
        return [micro.pin_memory() for micro in slices] if self.world.device.type == "cuda" else slices

    def _slice(self, micro: MicroBatch) -> MicroBatch:
        largest = micro.largest_in_step and micro.largest_in_step // self.mesh.sp_size
        return replace(micro, batch=self._objective.slice_of(micro.batch, self._group), largest_in_step=largest)

    def _reported(self, micro_batches: Sequence[MicroBatch], scored: Sequence[Scored]) -> list[Scored]:
        """Every rank of the replica has the complete micro-batches' outputs, and one reports them."""
        if not self.mesh.reports_loss:
            return []
        return [Scored(micro, output) for micro, (_, output) in zip(micro_batches, scored, strict=True)]
