"""The tensors of a micro-batch, and the interface of the collators that build them from examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from engines.data.sampler import Draw

EXAMPLE_LENGTHS = "example_lengths"
"""In a batch's `extras`, if an example has several documents: the tokens of each example."""


@dataclass(frozen=True)
class Batch:
    """Collated examples. The counts are computed on the host, so reading them never synchronizes the device."""

    inputs: Any
    labels: Tensor
    targets: float
    """The count that the loss is averaged over: labelled tokens, or examples."""
    tokens: int
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Anything else that the collator prepared for its objective."""

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a copy with `function` applied to every tensor."""
        inputs, labels, extras = map_tensors((self.inputs, self.labels, self.extras), function)
        return replace(self, inputs=inputs, labels=labels, extras=extras)


class Collator(ABC):
    """The part of an objective that runs on the host. It holds no model, so it can be sent to DataLoader workers."""

    has_tokens = True
    """Whether examples differ in length. If not, a rank never reads the examples of other ranks."""
    packed = False
    """Whether a micro-batch's examples are concatenated instead of padded."""
    longest_shared: int | None = None
    """A longer example must be alone in its micro-batch, or it would change the results for the others."""
    stacks = 1
    """The model's stacks of layers, of which a token runs through one."""

    @property
    def uses_dataset_lengths(self) -> bool:
        """Whether a dataset's `lengths` are what `length` would return."""
        return True

    @property
    def separates_documents(self) -> bool:
        """Whether the documents of an example should go to micro-batches one by one, and not together."""
        return False

    def documents(self, example: Any, number: int) -> list[Any]:
        """Return each of an example's documents as an example."""
        return [example]

    def for_evaluation(self) -> "Collator":
        return self

    @abstractmethod
    def length(self, example: Any) -> int:
        """Return an example's number of tokens, or 1 if only the caller's `collate_fn` could tell."""

    @abstractmethod
    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        """Build a batch from examples. `numbers` are their indices in the dataset, for error messages."""

    def collate_draws(self, examples: Sequence[Any], draws: Sequence[Draw]) -> Batch:
        """What the loader calls. A collator overrides it if its batches depend on the examples' epochs."""
        return self.collate(examples, [draw.example for draw in draws])

    @abstractmethod
    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        """Build a batch from the output of the caller's `collate_fn`."""


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to every tensor in nested mappings, lists, tuples and batches."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Batch):
        return value.map(function)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, function) for item in value)
    return value
