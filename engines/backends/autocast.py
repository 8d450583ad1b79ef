"""Base of the backends whose parameters are the fp32 master weights, and which compute under autocast."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from engines.backends import clipping
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.slices import FlatParam, ParamRange
from engines.distributed.mesh import Mesh
from engines.models.source import ModelHandle


class AutocastBackend(Backend):
    def __init__(
        self, handle: ModelHandle, mesh: Mesh, dtype: torch.dtype, max_grad_norm: float, elsewhere: Iterable[str] = ()
    ) -> None:
        super().__init__(handle, mesh)
        self._allocate_model(dtype, elsewhere)
        self._dtype, self._max_grad_norm = dtype, max_grad_norm
        self._trainable = {n: p for n, p in self.parameters.items() if p.requires_grad and n not in self._elsewhere}
        self._updated = self._trainable

    def flat_params(self) -> list[FlatParam]:
        return [
            FlatParam(parameter, [ParamRange(name, 0, parameter.numel(), 0)])
            for name, parameter in self._updated.items()
        ]

    def _start_optimizer(self, make_optimizer: MakeOptimizer, updated: dict[str, nn.Parameter]) -> None:
        """Make the optimizer for the complete model, so that all ranks have the same groups; keep only `updated`."""
        self.optimizer, self._updated = make_optimizer(self.model), updated
        kept = set(map(id, updated.values()))
        for group in self.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in kept]

    def _gradients(self) -> dict[str, Tensor]:
        gradients = {}
        for name, parameter in self._trainable.items():
            # ZeRO cannot tell an unused parameter from one whose gradient is zero, so neither does this.
            gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = gradients[name]
        return gradients

    def _squared_norm(self, gradients: Iterable[Tensor]) -> float:
        return float(clipping.squared_norm(gradients, self.world.device))

    def _step(self, squared_norm: float, divisor: float) -> float:
        """Step, given the squared norm of the complete model's gradient. Returns the norm, as `update` does."""
        norm = clipping.clipped_step(self.optimizer, squared_norm, divisor, self._max_grad_norm)
        self._clear_gradients()
        return norm

    def _clear_gradients(self) -> None:
        self.model.zero_grad()

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.world.device.type, self._dtype)
