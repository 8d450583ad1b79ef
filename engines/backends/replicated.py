"""Every rank holds the whole model and optimizer: one device, or DDP through accelerate. This is ZeRO stage 0."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from engines.backends.base import Backend, MakeOptimizer, Span, Unit, weighted
from engines.errors import UsageError
from engines.models.source import Blueprint
from engines.objectives.base import Batch, Criterion, Objective, Outcome
from engines.world import World


class Replicated(Backend):
    """The parameters are the fp32 master weights; autocast does the computing in `dtype`."""

    shards_optimizer = False

    def __init__(
        self,
        blueprint: Blueprint,
        objective: Objective,
        world: World,
        dtype: torch.dtype,
        make_optimizer: MakeOptimizer | None,
        max_grad_norm: float,
    ) -> None:
        super().__init__(blueprint, world, dtype)
        self._dtype = dtype
        self._max_grad_norm = max_grad_norm
        self._trainable = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self._criterion = Criterion(self.model, objective)
        self._wrapped: Any = self._criterion
        if make_optimizer is not None:
            self.optimizer = make_optimizer(self.model)
            if world.size > 1:
                self._wrapped = _distributed(self._criterion, world)

    def accumulate(self, batch: Batch, weight: float, *, is_last: bool) -> Outcome:
        with nullcontext() if is_last or self.world.size == 1 else self._wrapped.no_sync():
            with self._autocast():
                outcome = Outcome(*self._wrapped(batch.to(self.world.device)))
            # DDP averages over the ranks, where a sum is wanted.
            weighted(outcome.loss, weight * self.world.size).backward()
        return outcome

    def update(self, divisor: float) -> float:
        gradients = []
        for parameter in self._trainable.values():
            # ZeRO cannot tell an unused parameter from one whose gradient is zero, so neither does this.
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = gradient
            gradients.append(gradient)
        # In fp32, the sum of many millions of squares is off by enough to tell one layout from another. A row's is not.
        rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        norm = torch.linalg.vector_norm(rows, dtype=torch.float64).item() / divisor
        if math.isfinite(norm):
            clipping = min(1.0, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1.0
            if clipping != divisor:
                for gradient in gradients:
                    gradient.mul_(clipping / divisor)
            self.optimizer.step()
        self.model.zero_grad()
        return norm

    def infer(self, batch: Batch) -> Outcome:
        with torch.no_grad(), self._autocast():
            return Outcome(*self._criterion(batch.to(self.world.device)))

    def units(self) -> list[Unit]:
        return [Unit(parameter, [Span(name, 0, parameter.numel(), 0)]) for name, parameter in self._trainable.items()]

    def close(self) -> None:
        self._wrapped = None

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.world.device.type, self._dtype)


def _distributed(criterion: nn.Module, world: World) -> Any:
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.utils import patch_environment

    options = DistributedDataParallelKwargs(
        # This also stops DDP from regrouping gradients after a process's first step. That would change the order of
        # the sums, and a resumed run would differ from an unbroken one in its last bits.
        find_unused_parameters=True,
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
    )
    # What `accelerate launch` asked for is already in the settings, and must not be applied a second time.
    plain = {"accelerate_use_deepspeed": "false", "accelerate_mixed_precision": "no"}
    # Or it would take the local rank for the GPU's number, which is wrong where Slurm shows each task one GPU.
    with patch_environment(**plain, accelerate_bypass_device_map="true"):
        # Without `cpu`, accelerate takes CPU ranks for separate runs, and each trains alone.
        accelerator = Accelerator(cpu=world.device.type == "cpu", kwargs_handlers=[options])
        wrapped = accelerator.prepare_model(criterion, device_placement=False)
    if accelerator.native_amp or not isinstance(wrapped, nn.parallel.DistributedDataParallel):
        raise UsageError(
            "this process already has an Accelerator with a precision or a backend of its own. "
            "Make none before training, and put those choices in Settings."
        )
    return wrapped
