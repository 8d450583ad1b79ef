"""The token classification objective: cross-entropy on the tokens that have a label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engines.data import IGNORE_INDEX
from engines.data.batch import Batch
from engines.errors import UsageError
from engines.objectives.base import LossOutput
from engines.objectives.classification.problems import Problem, checked_problem
from engines.objectives.tagging.entities import SCORES, Scheme
from engines.objectives.tokens.collator import COUNTS, TokenCollator, integers
from engines.objectives.tokens.objective import TokenObjective

_OVERALL = (*SCORES, "accuracy")
_WORDS = "words"


class Tagging(TokenObjective):
    """Examples have `input_ids`, and `labels` with a tag's number or -100 for each token.

    An example may also have `word_starts`, the indices of the labelled tokens that the metrics count, which is all of
    them by default; and `continues`, if it is a further window of the text of the example before it.

    The model has an output for each of `tags`. `other_tags` are numbered after those: they occur only in evaluation,
    where they count in the metrics and not in the loss.
    """

    chooses_tokens = True

    def __init__(
        self,
        tags: Sequence[str],
        other_tags: Sequence[str] = (),
        *,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        has_flat_metrics: bool = False,
    ) -> None:
        super().__init__()
        self._problem = checked_problem("single_label_classification", tags, class_weights, label_smoothing)
        self._scheme, self._has_flat_metrics = Scheme([*tags, *other_tags]), has_flat_metrics
        self._latest: tuple[Any, np.ndarray, np.ndarray] | None = None

    def collator(self, model: Any) -> "TagCollator":
        if (outputs := model.config.num_labels) != len(self._problem.names):
            raise UsageError(f"{type(model).__name__} has {outputs} outputs for {len(self._problem.names)} tags.")
        return TagCollator(problem=self._problem)

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        logits = self.logits(model, batch).float()
        if torch.is_grad_enabled():
            return LossOutput(self._problem.loss(logits, batch.labels), batch.targets)
        # With no weights and no smoothing, an evaluation's loss can be compared with any other run's.
        is_known = batch.labels < logits.shape[1]
        loss = nn.functional.cross_entropy(logits, batch.labels.where(is_known, IGNORE_INDEX), reduction="sum")
        rows = torch.column_stack([batch.labels, logits.argmax(dim=1), batch.extras[_WORDS]]).int()
        return LossOutput(loss, is_known.sum(), rows, prediction_counts=batch.extras[COUNTS])

    def dataset_metrics(self, predictions: Sequence[Tensor], dataset: Any) -> dict[str, Any]:
        rows = torch.cat(list(predictions)).numpy()
        truth, predicted, _, starts_text = rows[rows[:, 2] > 0].T
        self._latest = dataset, predicted, starts_text
        metrics = self._scheme.metrics(truth, predicted, starts_text > 0)
        if self._has_flat_metrics:
            metrics |= {f"overall_{name}": metrics[name] for name in _OVERALL}
            for kind in self._scheme.types:
                own = metrics["per_class"].get(kind, dict.fromkeys((*SCORES, "support"), 0))
                metrics |= {f"{kind}_{name}": own[name] for name in SCORES} | {f"{kind}_number": own["support"]}
        return metrics

    def predicted_tags(self, dataset: Any) -> Iterator[list[str]] | None:
        """Return each text's tags, if the latest evaluation was of this dataset. A run's last is of its test set."""
        if self._latest is None or self._latest[0] is not dataset:
            return None
        _, predicted, starts_text = self._latest
        return (
            [self._problem.names[tag] for tag in text] for text in np.split(predicted, starts_text.nonzero()[0][1:])
        )

    def metric_names(self) -> list[str]:
        if not self._has_flat_metrics:
            return list(_OVERALL)
        by_type = (f"{kind}_{name}" for kind in self._scheme.types for name in (*SCORES, "number"))
        return [*_OVERALL, *(f"overall_{name}" for name in _OVERALL), *by_type]

    def identity(self) -> dict[str, Any]:
        return {
            "the classes": self._problem.names,
            "class_weights": self._problem.class_weights,
            "label_smoothing": self._problem.label_smoothing,
        }


class TagPrediction(Tagging):
    """Gives the likeliest tag and its probability for each labelled token. The labels' values are ignored."""

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        probabilities, tags = self.logits(model, batch).float().softmax(dim=1).max(dim=1)
        rows = torch.stack([tags.float(), probabilities], dim=1)
        return LossOutput(rows.new_zeros(()), len(rows), rows, prediction_counts=batch.extras[COUNTS])


@dataclass(frozen=True, kw_only=True)
class TagCollator(TokenCollator):
    problem: Problem
    evaluates: bool = False

    def for_evaluation(self) -> "TagCollator":
        return replace(self, evaluates=True)

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        by_token = [integers(example["labels"]) for example in examples]
        chosen = [(own != IGNORE_INDEX).nonzero()[:, 0] for own in by_token]
        labels = torch.cat([own[indices] for own, indices in zip(by_token, chosen, strict=True)])
        if not self.evaluates:
            return self.batch(examples, numbers, labels=labels, targets=self.problem.weight(labels), chosen=chosen)
        extras = {_WORDS: torch.cat(list(map(_word_marks, examples, chosen)))}
        return self.batch(examples, numbers, labels=labels, targets=len(labels), chosen=chosen, extras=extras)


def _word_marks(example: Any, chosen: Tensor) -> Tensor:
    """Return for each chosen token whether it starts a word, and whether it starts a text."""
    marks = torch.zeros(len(chosen), 2, dtype=torch.int64)
    marks[:, 0] = torch.isin(chosen, integers(example.get("word_starts", chosen)))
    marks[:1, 1] = not example.get("continues", False)
    return marks
