"""A micro-batch, and the collator that makes one from examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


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
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs, labels, extras = map_tensors((self.inputs, self.labels, self.extras), change)
        return replace(self, inputs=inputs, labels=labels, extras=extras)


class Collator(ABC):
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
    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        """Take what a caller's collator made."""


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value
