"""The seam between the loop and what it minimises."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engines.data.batch import Batch, Collator
from engines.kernels.fusing import FusedLayers
from engines.objectives.custom_metrics import CustomMetrics
from engines.settings import Settings


class LossOutput(NamedTuple):
    loss: Tensor
    """Summed over the batch's targets."""
    targets: Tensor | float
    """What to divide it by: the batch's targets, unless a caller's loss says otherwise."""
    predictions: Tensor | None = None
    """A row for each example, in evaluation, if the objective's metrics need them."""
    outputs: Sequence[tuple[Tensor, Tensor]] = ()
    """Each example's logits and labels, in evaluation, if the caller has metrics."""


class Objective(ABC):
    layers = FusedLayers()
    """What `active` applies, once `prepare` has chosen it."""
    custom_metrics: CustomMetrics | None = None

    @abstractmethod
    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        """Choose the fastest path that this model is proven to allow. Its weights may not be loaded yet."""

    @abstractmethod
    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        """Run the model on a batch."""

    @abstractmethod
    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        """An evaluation's figures besides its loss. `predictions` are in the dataset's order."""

    @abstractmethod
    def metric_names(self) -> list[str]:
        """The keys of `metrics`, so that a wrong name is refused before training."""

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged, once `prepare` has run. Checkpoints store the keys."""
        return {}

    def active(self, model: nn.Module) -> AbstractContextManager[None]:
        """Held around forward and backward passes. Outside it the model is as its owner made it."""
        return nullcontext()


class ModelWithLoss(nn.Module):
    """A model with its objective: the module that a backend wraps, so that its hooks see the whole computation."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(self.objective.compute_loss(self.model, batch))


def fused_layers(model: nn.Module, settings: Settings, *, has_loss_fn: bool) -> FusedLayers:
    """A caller's loss may take a gradient's gradient, which the kernels do not have."""
    is_wanted = not has_loss_fn if settings.fused_layers is None else settings.fused_layers
    return FusedLayers(model if is_wanted else None)


def logits_of(outputs: Any) -> Tensor:
    """The logits, whether a model returns them alone, first in a tuple, or by name."""
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else getattr(outputs, "logits", outputs)
