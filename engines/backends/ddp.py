"""One device, or DistributedDataParallel: every replica holds its complete model and optimizer state (ZeRO stage 0)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import parse_flag_from_env, set_numa_affinity
from torch import nn

from engines.backends.autocast import AutocastBackend
from engines.backends.base import MakeOptimizer, Scored, Step, weighted
from engines.backends.slices import SHARDED
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.kernels import accumulation
from engines.models.source import ModelHandle
from engines.objectives.base import LossOutput, ModelWithLoss, Objective


class DdpBackend(AutocastBackend):
    def __init__(
        self,
        handle: ModelHandle,
        objective: Objective,
        mesh: Mesh,
        dtype: torch.dtype,
        make_optimizer: MakeOptimizer | None,
        max_grad_norm: float,
    ) -> None:
        super().__init__(handle, mesh, dtype, max_grad_norm)
        self._model_with_loss = ModelWithLoss(self.model, objective)
        self._wrapped: Any = self._model_with_loss
        if make_optimizer is not None:
            self.optimizer = make_optimizer(self.model)
            if mesh.dp_sp_size > 1:
                self._wrapped = _wrap_in_ddp(self._model_with_loss, mesh)

    def accumulate(self, step: Step) -> list[Scored]:
        scored = []
        for number, micro in enumerate(step.micro_batches):
            step.seed_dropout(self.mesh, number)
            defers_all_reduce = self.mesh.dp_sp_size > 1 and micro is not step.micro_batches[-1]
            with self._wrapped.no_sync() if defers_all_reduce else nullcontext():
                with self.timeline.span("compute", "forward", number), self._autocast():
                    output = LossOutput(*self._wrapped(micro.batch.to(self.world.device)))
                with self.timeline.span("compute", "backward", number):
                    weighted(output.loss, step.weight if micro.examples else 0.0).backward()
            scored.append(Scored.of(micro, output))
        return scored

    def update(self, divisor: float) -> float:
        gradients, mesh = self._gradients(), self.mesh
        if mesh.tp_size == 1:
            return self._step(self._squared_norm(gradients.values()), divisor)
        # A weight that all tensor-parallel ranks hold counts once in the norm.
        counted = (g for name, g in gradients.items() if mesh.tp_rank == 0 or hasattr(self.parameters[name], SHARDED))
        return self._step(self.world.sum([self._squared_norm(counted) if mesh.dp_rank == 0 else 0.0])[0], divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        with torch.no_grad(), self._autocast():
            return [Scored(m, LossOutput(*self._model_with_loss(m.batch.to(self.world.device)))) for m in micro_batches]

    @contextmanager
    def generating(self) -> Iterator[bool]:
        with torch.no_grad(), self._autocast():
            yield False

    def close(self) -> None:
        self._wrapped = None
        self.model.zero_grad()
        accumulation.release_gradients(self._trainable.values())

    def _clear_gradients(self) -> None:
        """DDP's gradients are views of its buckets. Set to None, they would be allocated again beside the buckets."""
        is_sparse = any(getattr(module, "sparse", None) is True for module in self.model.modules())
        if self.mesh.dp_sp_size == 1 and self.world.device.type == "cpu":
            accumulation.recycle_gradients(self._trainable.values())
        self.model.zero_grad(set_to_none=self.mesh.dp_sp_size == 1 or is_sparse)


def _sum_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Replaces DDP's mean, which rounds differently in a process's first step than in its later ones."""
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def _wrap_in_ddp(module: nn.Module, mesh: Mesh) -> nn.parallel.DistributedDataParallel:
    if parse_flag_from_env("ACCELERATE_CPU_AFFINITY"):
        # `accelerate launch --enable_cpu_affinity` leaves this to each rank.
        set_numa_affinity(mesh.world.device.index or 0)
    wrapped = nn.parallel.DistributedDataParallel(
        module,
        # The default group, where it fits: another would cost a second NCCL communicator.
        process_group=mesh.dp_group() if mesh.tp_size > 1 else None,
        # This also stops DDP from rebuilding its buckets after a process's first step. That would change the order of
        # the sums, and a resumed run would differ from an uninterrupted one in its last bits.
        find_unused_parameters=True,
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
    )
    wrapped.register_comm_hook(wrapped.process_group, _sum_hook)
    return wrapped
