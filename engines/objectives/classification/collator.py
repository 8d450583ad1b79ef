"""Collates a classifier's examples into micro-batches: stacked as they are or, for tokens, padded or packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from engines.data.batch import Batch, Collator
from engines.errors import UsageError
from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs
from engines.objectives.base import refuse_unknown_tokens
from engines.objectives.classification.examples import Inputs, take_apart, taken_by
from engines.objectives.classification.packing import Packing
from engines.objectives.classification.problems import Problem
from engines.objectives.fast_paths import agrees, outputs_of

_COLLATED = "the batch that the collator makes"


@dataclass(frozen=True)
class StackingCollator(Collator):
    """Stacks examples. `keywords` are those that the model takes. With no `problem`, labels are not validated."""

    keywords: frozenset[str] | None = None
    problem: Problem | None = None
    has_tokens: bool = False
    longest_shared: int | None = None

    def length(self, example: Any) -> int:
        return 1

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        inputs, labels = zip(*map(self._parts, examples, (f"example {number}" for number in numbers)), strict=True)
        joined, tokens = self._join(inputs, numbers)
        return self._batch(joined, _stacked_labels(labels, numbers), tokens, numbers)

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        inputs, labels = self._parts(collated, _COLLATED)
        tokens = 0
        if isinstance(inputs, dict) and isinstance(ids := inputs.get("input_ids"), Tensor):
            tokens = int(inputs["attention_mask"].count_nonzero()) if "attention_mask" in inputs else ids.numel()
        return self._batch(inputs, _stacked_labels(labels, numbers), tokens, numbers)

    def _parts(self, example: Any, place: str) -> tuple[Inputs, Any]:
        inputs, label = take_apart(example, place)
        if label is None:
            raise UsageError(f"{place} has no label. A dict must have it under `labels` or `label`.")
        return taken_by(self.keywords, inputs, place), label

    def _join(self, inputs: Sequence[Any], numbers: Sequence[int]) -> tuple[Inputs, int]:
        """Return the model's inputs, and the number of tokens in them."""
        if isinstance(inputs[0], tuple):
            return tuple(_stacked(column, numbers) for column in zip(*inputs, strict=True)), 0
        return {key: _stacked([each[key] for each in inputs], numbers) for key in inputs[0]}, 0

    def _batch(self, inputs: Inputs, labels: Tensor, tokens: int, numbers: Sequence[int]) -> Batch:
        if self.problem is None:
            return Batch(inputs, labels, len(numbers), tokens, {"labels": HostLabels(labels, numbers)})
        labels = self.problem.shaped(labels)
        on_host = HostLabels(labels, numbers)
        on_host.check(self.problem, len(self.problem.names) or None)
        return Batch(inputs, labels, self.problem.weight(labels), tokens, {"labels": on_host})


@dataclass(frozen=True)
class TextCollator(StackingCollator):
    """Pads or packs dicts of `input_ids` and other per-token values. `trims` drops the padding that they came with."""

    has_tokens: bool = True
    trims: bool = True
    pad_id: int = 0
    padding_side: Literal["left", "right"] = "right"
    vocabulary: int | None = None
    packing: Packing | None = None
    packed: bool = False

    def length(self, example: Any) -> int:
        inputs, _ = take_apart(example, "an example")
        if not isinstance(inputs, dict) or "input_ids" not in inputs:
            return 1
        mask = inputs.get("attention_mask") if self.trims else None
        return len(inputs["input_ids"]) if mask is None else int(torch.as_tensor(mask).count_nonzero())

    def check_padding(self, probe: Any) -> str | None:
        """Check that the probe model gives a padded text the same outputs as that text alone."""
        # A model that pools pairs of tokens meets the padding after only one of the first two.
        ids = documents(probe, (5, 6, LONGEST_DOCUMENT))
        padded, _ = self._join([{"input_ids": text} for text in ids], range(len(ids)))
        alone = torch.cat([outputs_of(probe, plain_inputs(probe, text)) for text in ids])
        if agrees(outputs_of(probe, padded), alone):
            return None
        return f"{type(probe).__name__} gives a padded example other outputs than it gives that example alone"

    def _join(self, inputs: Sequence[Any], numbers: Sequence[int]) -> tuple[dict[str, Any], int]:
        rows = list(map(self._tokens, inputs, numbers))
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        tokens = sum(int(mask.count_nonzero()) for mask in columns["attention_mask"])
        if self.packing is not None:
            return self.packing.model_inputs(columns), tokens
        padded = {
            key: pad_sequence(column, True, self.pad_id if key == "input_ids" else 0, self.padding_side)
            for key, column in columns.items()
        }
        return padded, tokens

    def _tokens(self, inputs: Any, number: int) -> dict[str, Tensor]:
        if not isinstance(inputs, dict) or "input_ids" not in inputs:
            raise UsageError(f"example {number} has no `input_ids`, as the first example does.")
        row = {key: torch.as_tensor(value) for key, value in inputs.items()}
        ids = row["input_ids"] = row["input_ids"].long()
        is_real = row.setdefault("attention_mask", torch.ones_like(ids)).bool()
        for key, values in row.items():
            if ids.ndim != 1 or values.shape != ids.shape:
                raise UsageError(
                    f"example {number}: `input_ids` has shape {tuple(ids.shape)} and `{key}` {tuple(values.shape)}. "
                    "Both must be flat and equally long."
                )
        if not is_real.any():
            raise UsageError(f"example {number} has no tokens.")
        refuse_unknown_tokens(ids, self.vocabulary, number)
        return {key: values[is_real] for key, values in row.items()} if self.trims else row


@dataclass(frozen=True)
class HostLabels:
    """A batch's labels on the host, where validating them needs no device sync.

    Some models reveal their number of classes only when they run.
    """

    labels: Tensor
    numbers: Sequence[int]

    def check(self, problem: Problem, outputs: int | None) -> None:
        if problem.label_error(self.labels, outputs) is None:
            return
        for label, number in zip(self.labels.split(1), self.numbers, strict=False):
            if error := problem.label_error(label, outputs):
                raise UsageError(
                    f"the label of example {number} {error}. Correct it; or, if the labels mean something else, "
                    "pass problem_type or a loss_fn."
                )


def _stacked_labels(labels: Any, numbers: Sequence[int]) -> Tensor:
    """Stack the labels: integers as int64, and others as float32."""
    stacked = labels if isinstance(labels, Tensor) else _stacked(list(labels), numbers)
    if not isinstance(stacked, Tensor):
        raise UsageError(f"the label of example {numbers[0]} is {labels[0]!r:.60}. Give classes by their numbers.")
    return stacked.float() if stacked.is_floating_point() else stacked.long()


def _stacked(values: Sequence[Any], numbers: Sequence[int]) -> Any:
    try:
        return default_collate([_as_tensors(value) for value in values])
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"example {numbers[0]} and those beside it cannot be stacked ({str(error).splitlines()[0]}). Make them "
            "tensors of one shape, or pass a data_collator."
        ) from error


def _as_tensors(value: Any) -> Any:
    """Convert numbers and lists of them to tensors. PyTorch's collator would transpose the lists."""
    is_numbers = isinstance(value, list | int | float) and _is_numeric(value)
    return torch.as_tensor(value) if is_numbers else value


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float | np.number)
