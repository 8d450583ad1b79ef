"""Every replica holds its whole model and optimizer: one device, or DDP through accelerate. This is ZeRO stage 0."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from engines.backends.autocast import AutocastBackend
from engines.backends.base import MakeOptimizer, Scored, Step, weighted
from engines.backends.slices import SHARDED
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.errors import UsageError
from engines.models.source import ModelHandle
from engines.objectives.base import LossOutput, ModelWithLoss, Objective

_DDP_OPTIONS: dict[str, Any] = {
    # This also stops DDP from regrouping gradients after a process's first step. That would change the order of the
    # sums, and a resumed run would differ from an unbroken one in its last bits.
    "find_unused_parameters": True,
    "broadcast_buffers": False,
    "gradient_as_bucket_view": True,
}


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
            if mesh.dp_size > 1:
                self._wrapped = _distributed(self._model_with_loss, mesh)
                self._wrapped.register_comm_hook(self._wrapped.process_group, _summed)

    def accumulate(self, step: Step) -> list[Scored]:
        scored, replicas = [], self.mesh.dp_size
        for number, micro in enumerate(step.micro_batches):
            step.seed_dropout(self.mesh, number)
            with nullcontext() if micro is step.micro_batches[-1] or replicas == 1 else self._wrapped.no_sync():
                with self.timeline.span("compute", "forward", number), self._autocast():
                    output = LossOutput(*self._wrapped(micro.batch.to(self.world.device)))
                with self.timeline.span("compute", "backward", number):
                    weighted(output.loss, step.weight if micro.examples else 0.0).backward()
            scored.append(Scored.of(micro, output))
        return scored

    def update(self, divisor: float) -> float:
        gradients, mesh = self._gradients(), self.mesh
        if mesh.tp_size == 1:
            return self._step(self._squares(gradients.values()), divisor)
        counted = (g for name, g in gradients.items() if mesh.tp_rank == 0 or hasattr(self.parameters[name], SHARDED))
        return self._step(self.world.sum([self._squares(counted) if mesh.dp_rank == 0 else 0.0])[0], divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        with torch.no_grad(), self._autocast():
            return [Scored(m, LossOutput(*self._model_with_loss(m.batch.to(self.world.device)))) for m in micro_batches]

    def close(self) -> None:
        self._wrapped = None
        self.model.zero_grad()

    def _clear_gradients(self) -> None:
        """DDP's gradients are views of its buckets. Dropped, they would be made a second time beside those."""
        is_sparse = any(getattr(module, "sparse", None) is True for module in self.model.modules())
        self.model.zero_grad(set_to_none=self.mesh.dp_size == 1 or is_sparse)


def _summed(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """In place of DDP's mean, which rounds one way in a process's first step and another way in its later ones."""
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def _distributed(model_with_loss: nn.Module, mesh: Mesh) -> Any:
    if mesh.tp_size > 1:
        # accelerate would reduce over all the ranks.
        return nn.parallel.DistributedDataParallel(model_with_loss, process_group=mesh.dp_group(), **_DDP_OPTIONS)
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.utils import patch_environment

    options = DistributedDataParallelKwargs(**_DDP_OPTIONS)
    # What `accelerate launch` asked for is already in the settings, and must not be applied a second time.
    plain = {"accelerate_use_deepspeed": "false", "accelerate_mixed_precision": "no"}
    plain["accelerate_dynamo_backend"] = "no"
    # Or it would take the local rank for the GPU's number, which is wrong where Slurm shows each task one GPU.
    with patch_environment(**plain, accelerate_bypass_device_map="true"):
        # Without `cpu`, accelerate takes CPU ranks for separate runs, and each trains alone.
        accelerator = Accelerator(cpu=mesh.world.device.type == "cpu", kwargs_handlers=[options])
        wrapped = accelerator.prepare_model(model_with_loss, device_placement=False)
    if accelerator.native_amp or not isinstance(wrapped, nn.parallel.DistributedDataParallel):
        raise UsageError(
            "this process already has an Accelerator with a precision or a backend of its own. "
            "Make none before training, and put those choices in Settings."
        )
    return wrapped
