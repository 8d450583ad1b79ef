"""What a label means, and the loss and the metrics that follow from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from engines.errors import UsageError
from engines.objectives.classification import metrics
from engines.objectives.classification.problem_types import ProblemType


@dataclass(frozen=True)
class Problem(ABC):
    """A problem type. `names` has one entry per model output, or is empty if only a forward pass can tell how many."""

    names: tuple[str, ...] = ()
    class_weights: tuple[float, ...] | None = None
    label_smoothing: float = 0.0

    def shaped(self, labels: Tensor) -> Tensor:
        return labels

    @abstractmethod
    def label_error(self, labels: Tensor, outputs: int | None) -> str | None:
        """Describe what is wrong with a batch's host labels for a model with this many outputs, or return None."""

    def check_class_count(self, count: int) -> None:
        if self.class_weights is not None and len(self.class_weights) != count:
            raise UsageError(f"there are {len(self.class_weights)} class weights for {count} classes. Give one each.")

    def weight(self, labels: Tensor) -> float:
        """Return what a batch adds to the denominator of a step's loss."""
        return len(labels)

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the loss, summed over the examples."""

    def can_score(self, logits: Tensor, labels: Tensor) -> bool:
        return labels.numel() == logits.numel()

    @abstractmethod
    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the least that `metrics` needs of each example."""

    @abstractmethod
    def metrics(self, predictions: Tensor) -> dict[str, Any]: ...

    @abstractmethod
    def metric_names(self) -> list[str]: ...

    def _weights(self, device: torch.device) -> Tensor | None:
        return None if self.class_weights is None else torch.tensor(self.class_weights, device=device)

    def _names(self, count: int) -> Sequence[str]:
        return self.names if len(self.names) == count else [str(number) for number in range(count)]


class SingleLabel(Problem):
    """A class's number; or a probability for each class, as mixup makes."""

    def shaped(self, labels: Tensor) -> Tensor:
        return labels[:, 0] if labels.shape[1:] == (1,) else labels

    def label_error(self, labels: Tensor, outputs: int | None) -> str | None:
        if labels.ndim == 2 and labels.is_floating_point():
            return _size_error(labels, outputs)
        if labels.ndim != 1 or labels.is_floating_point():
            return f"is {labels[0].tolist()}, not a class's number"
        if outputs == 1:
            return "is a class's number, but the model has a single output"
        invalid = labels[(labels < 0) | (labels >= (outputs or math.inf))]
        if not len(invalid):
            return None
        last = f" to {outputs - 1}" if outputs else ""
        return f"is {int(invalid[0])}, but classes are numbered from 0{last}"

    def weight(self, labels: Tensor) -> float:
        if self.class_weights is None or labels.ndim == 2:
            return len(labels)
        return sum(self.class_weights[label] for label in labels.tolist())

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        weights = self._weights(logits.device)
        return cross_entropy(logits, labels, weights, reduction="sum", label_smoothing=self.label_smoothing)

    def can_score(self, logits: Tensor, labels: Tensor) -> bool:
        return logits.shape[1] > 1 and labels.numel() in (len(logits), logits.numel())

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        truth = labels.argmax(dim=1) if labels.shape == logits.shape else labels.long().reshape(-1)
        is_in_top = (logits.topk(min(5, logits.shape[1])).indices == truth[:, None]).any(dim=1)
        return torch.stack([truth, logits.argmax(dim=1), is_in_top, torch.full_like(truth, logits.shape[1])], dim=1)

    def metrics(self, predictions: Tensor) -> dict[str, Any]:
        truth, predicted, is_in_top, (classes, *_) = predictions.numpy().T
        top = {"top5_accuracy": float(is_in_top.mean())} if classes > 5 else {}
        return metrics.single_label(truth, predicted, self._names(classes)) | top

    def metric_names(self) -> list[str]:
        names = list(metrics.SINGLE_LABEL)
        if len(self.names) > 5:
            names.append("top5_accuracy")
        return names


class MultiLabel(Problem):
    """A 0 or a 1 for each class. A class's weight is that of its positive examples."""

    def label_error(self, labels: Tensor, outputs: int | None) -> str | None:
        invalid = labels[~((labels >= 0) & (labels <= 1))]
        if len(invalid):
            return f"has {invalid[0].item():g}, where multi-label data has 0 or 1"
        return _size_error(labels, outputs)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        weights, labels = self._weights(logits.device), labels.float().view_as(logits)
        return binary_cross_entropy_with_logits(logits, labels, reduction="none", pos_weight=weights).mean(dim=1).sum()

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels.view_as(logits) > 0.5, logits > 0], dim=1)

    def metrics(self, predictions: Tensor) -> dict[str, Any]:
        truth, predicted = predictions.numpy().swapaxes(0, 1)
        return metrics.multi_label(truth, predicted, self._names(truth.shape[1]))

    def metric_names(self) -> list[str]:
        return list(metrics.MULTI_LABEL)


class Regression(Problem):
    """A value for each of the model's outputs."""

    def label_error(self, labels: Tensor, outputs: int | None) -> str | None:
        return _size_error(labels, outputs) if labels.isfinite().all() else "is not a finite number"

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits - labels.view_as(logits)).square().mean(dim=1).sum()

    def predictions(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([labels.float().view_as(logits), logits], dim=1)

    def metrics(self, predictions: Tensor) -> dict[str, Any]:
        truth, predicted = predictions.double().numpy().swapaxes(0, 1)
        return metrics.regression(truth, predicted)

    def metric_names(self) -> list[str]:
        return list(metrics.REGRESSION)


PROBLEMS: dict[str, type[Problem]] = dict(
    zip(get_args(ProblemType), (SingleLabel, MultiLabel, Regression), strict=True)
)


def problem_type_of(labels: Tensor, outputs: int | None) -> ProblemType:
    """Infer the problem type from a batch's labels."""
    if labels[0].numel() > 1:
        return "multi_label_classification"
    return "regression" if labels.is_floating_point() or outputs == 1 else "single_label_classification"


def checked_problem(
    problem_type: str, names: Sequence[str], class_weights: Sequence[float] | None, label_smoothing: float
) -> Problem:
    if problem_type not in PROBLEMS:
        raise UsageError(f"problem_type must be one of {', '.join(PROBLEMS)}, not {problem_type!r}.")
    kind = PROBLEMS[problem_type]
    if not 0 <= label_smoothing < 1:
        raise UsageError(f"label smoothing must be at least 0 and below 1, not {label_smoothing}.")
    if label_smoothing and kind is not SingleLabel:
        raise UsageError(f"label smoothing needs one class for each example, but this is {problem_type}.")
    if class_weights is None:
        return kind(tuple(names), None, label_smoothing)
    if kind is Regression:
        raise UsageError("class weights are given, but this is regression, which has no classes.")
    try:
        weights = tuple(float(weight) for weight in class_weights)
    except (TypeError, ValueError):
        raise UsageError(f"class_weights must be a number for each class, not {class_weights!r}.") from None
    if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise UsageError(f"class weights must be finite, not negative and not all zero, but are {list(weights)}.")
    problem = kind(tuple(names) or tuple(map(str, range(len(weights)))), weights, label_smoothing)
    problem.check_class_count(len(problem.names))
    return problem


def _size_error(labels: Tensor, outputs: int | None) -> str | None:
    values = labels[0].numel()
    if outputs in (None, values):
        return None
    value_noun = "value" if values == 1 else "values"
    output_noun = "output" if outputs == 1 else "outputs"
    return f"has {values} {value_noun}, but the model has {outputs} {output_noun}"
