"""The seam between the loop and what it minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engines.kernels.fusing import FusedLayers
from engines.objectives.callers_metrics import CallersMetrics
from engines.settings import Settings


@dataclass(frozen=True)
class Batch:
    """Collated examples. The counts are made on the host, so nothing waits for the device to learn them."""

    inputs: Any
    labels: Tensor
    targets: float
    """What the loss is averaged over: labelled tokens, or examples."""
    tokens: int
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the objective prepared for itself."""

    def to(self, device: torch.device) -> "Batch":
        return self.changed(lambda tensor: tensor.to(device, non_blocking=True))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs, labels, extras = map_tensors((self.inputs, self.labels, self.extras), change)
        return replace(self, inputs=inputs, labels=labels, extras=extras)


class Outcome(NamedTuple):
    loss: Tensor
    """Summed over the batch's targets."""
    targets: Tensor | float
    """What to divide it by: the batch's targets, unless a caller's loss says otherwise."""
    predictions: Tensor | None = None
    """A row for each example, in evaluation, if the objective's metrics need them."""
    outputs: Sequence[tuple[Tensor, Tensor]] = ()
    """Each example's logits and labels, in evaluation, if the caller has metrics."""


class Collation(ABC):
    """The half of an objective that works on the host. It holds no model, so it can be sent to data workers."""

    has_tokens = True
    """Whether examples differ in cost. If not, a rank never reads another's examples."""
    packed = False
    longest_shared: int | None = None
    """An example of more tokens must have a micro-batch to itself, or it would change the results."""

    @abstractmethod
    def length(self, example: Any) -> int:
        """An example's tokens, or 1 if only a caller's collator could tell."""

    @abstractmethod
    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        """`numbers` are the examples' places in their dataset, for messages."""

    @abstractmethod
    def adopt(self, collated: Any, numbers: Sequence[int]) -> Batch:
        """Take what a caller's collator made."""


class Objective(ABC):
    layers = FusedLayers()
    """What `active` applies, once `prepare` has chosen it."""
    callers_metrics: CallersMetrics | None = None

    @abstractmethod
    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collation:
        """Choose the fastest path that this model is proven to allow. Its weights may not be loaded yet."""

    @abstractmethod
    def outcome(self, model: nn.Module, batch: Batch) -> Outcome:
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


class Criterion(nn.Module):
    """A model with its objective: the module that a backend wraps, so that its hooks see the whole computation."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Batch) -> tuple[Any, ...]:
        return tuple(self.objective.outcome(self.model, batch))


def fused_layers(model: nn.Module, settings: Settings, *, has_loss_fn: bool) -> FusedLayers:
    """A caller's loss may take a gradient's gradient, which the kernels do not have."""
    is_wanted = not has_loss_fn if settings.fused_layers is None else settings.fused_layers
    return FusedLayers(model if is_wanted else None)


def logits_of(outputs: Any) -> Tensor:
    """The logits, whether a model returns them alone, first in a tuple, or by name."""
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else getattr(outputs, "logits", outputs)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value
