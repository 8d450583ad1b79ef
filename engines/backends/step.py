"""What the loop gives a backend to run, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engines.data.loader import MicroBatch
from engines.distributed.mesh import Grid
from engines.objectives.base import Outcome
from engines.system.seeds import seed_all


@dataclass(frozen=True)
class Step:
    """A replica's share of an optimizer step. The gradient of each micro-batch's summed loss counts `weight` times."""

    micro_batches: Sequence[MicroBatch]
    weight: float
    number: int
    epoch: int
    seed: int

    def seed_dropout(self, grid: Grid, micro_batch: int, stage: int = 0) -> None:
        """A replica's shards draw the same masks, which keeps the weights that they all hold equal."""
        seed_all(grid.world.device, self.seed, "dropout", self.number, grid.replica, stage, micro_batch)


class Scored(NamedTuple):
    micro: MicroBatch
    outcome: Outcome

    @classmethod
    def of(cls, micro: MicroBatch, outcome: Outcome) -> "Scored":
        return cls(micro, outcome._replace(loss=outcome.loss.detach()))


def weighted(loss: Tensor, weight: float) -> Tensor:
    """What to call `backward` on. A loss that is not finite spoils the gradient, so that every rank skips the step."""
    return loss * torch.where(loss.detach().isfinite(), weight, torch.nan)
