"""ZeRO-2's update from a rank's flat fp32 shares of the gradient.

DeepSpeed's own reads the shares once for overflows, once in fp64 for the norm, and once more to clip them, and waits
for the device after each. This one reads them for the norm, and waits once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from engines.backends import clipping
from engines.backends.slices import SHARDED, FlatParam
from engines.backends.zero import deepspeed_adapter
from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive


@dataclass(frozen=True)
class Zero2Update:
    """`groups` are the optimizer's parameters by name, and `flat_params` this rank's shares of the master weights."""

    engine: Any
    optimizer: Optimizer
    groups: Sequence[Mapping[str, Tensor]]
    flat_params: Sequence[FlatParam]
    mesh: Mesh

    def run(self, shares: Sequence[Tensor], divisor: float) -> float:
        """Collective. As `Backend.update`."""
        squares = clipping.squared_norm(self._counted(shares), self.mesh.world.device)
        if self.mesh.world.size > 1:
            with peers_alive():
                dist.all_reduce(squares)

        def step() -> float:
            return clipping.clipped_step(self.optimizer, float(squares), divisor, self.engine.gradient_clipping())

        for flat_param, share in zip(self.flat_params, shares, strict=True):
            flat_param.parameter.grad = share
        norm = deepspeed_adapter.step_by(self.engine, step)
        self.optimizer.zero_grad()
        return norm

    def _counted(self, shares: Sequence[Tensor]) -> Sequence[Tensor]:
        """In the norm, a weight that all of a replica's tensor-parallel ranks hold counts on the first of them."""
        if self.mesh.tp_rank == 0:
            return shares
        return [
            share[param_range.offset : param_range.offset + param_range.size]
            for group, flat_param, share in zip(self.groups, self.flat_params, shares, strict=True)
            for param_range in flat_param.ranges
            if hasattr(group[param_range.name], SHARDED)
        ]
