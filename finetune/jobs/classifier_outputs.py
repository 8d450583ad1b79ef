"""The columns that `finetune predict` adds for a text or image classifier."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from engines.objectives.classification.problem_types import ProblemType
from finetune.jobs.interfaces import PredictRequest


class ClassifierOutputs:
    def __init__(self, request: PredictRequest, problem_type: ProblemType, classes: Sequence[str]) -> None:
        if problem_type != "multi_label_classification":
            request.refuse("not a multi-label model", threshold=request.threshold)
        if problem_type == "regression":
            request.refuse("a regressor", all_scores=request.all_scores)
        self._problem_type, self._classes = problem_type, classes
        self._threshold, self._all_scores = request.threshold or 0.5, request.all_scores

    def columns(self) -> list[str]:
        if self._problem_type == "regression":
            return ["predicted_value"] if len(self._classes) == 1 else [f"predicted_{name}" for name in self._classes]
        columns = ["predicted_label", "predicted_score"]
        if self._all_scores:
            columns += [f"score_{name}" for name in self._classes]
        return columns

    def values(self, logits: Tensor) -> Iterator[Any]:
        if self._problem_type == "regression":
            yield from map(rounded, logits.tolist())
            return
        if self._problem_type == "multi_label_classification":
            scores = logits.sigmoid()
            chosen = (scores > self._threshold).nonzero().flatten().tolist()
            yield [self._classes[number] for number in chosen]
            yield [rounded(score) for score in scores[chosen].tolist()]
        else:
            scores = logits.softmax(dim=0)
            yield self._classes[int(logits.argmax())]
            yield rounded(scores.max().item())
        if self._all_scores:
            yield from map(rounded, scores.tolist())


def rounded(value: float) -> float:
    """Drop the digits that float32 never held."""
    return float(f"{value:.7g}")
