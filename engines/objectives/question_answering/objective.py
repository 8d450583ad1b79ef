"""The question answering objective: cross-entropy of an answer's first and last token, within its window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch
from engines.data.mixture import sources_of
from engines.errors import UsageError
from engines.objectives.base import LossOutput
from engines.objectives.question_answering import metrics
from engines.objectives.question_answering.answers import Question, best_answers, best_spans
from engines.objectives.tokens.collator import COUNTS, TokenCollator
from engines.objectives.tokens.objective import TokenObjective
from engines.optim.learning_rates import LearningRates

_SLOTS, _CONTEXTS, _NULLS = "slots", "contexts", "nulls"


@dataclass(frozen=True, kw_only=True)
class WindowCollator(TokenCollator):
    """An example is one window. Besides its tokens it has these positions among them:

    - `start_positions` and `end_positions`: the answer's first and last token, as transformers' models take them.
    - `null_position`: the token that both of those name if the window has no answer.
    - `context_range`: the context's first token, and the one after its last.
    """

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        lengths = torch.tensor([self.length(example) for example in examples])
        labels = torch.tensor([[example["start_positions"], example["end_positions"]] for example in examples])
        if outside := ((labels < 0) | (labels >= lengths[:, None])).any(1).nonzero().flatten().tolist():
            raise UsageError(f"example {numbers[outside[0]]} has an answer position outside its tokens.")
        extras = {
            _SLOTS: (torch.arange(int(lengths.max())) < lengths[:, None]).flatten().nonzero().flatten(),
            _CONTEXTS: torch.tensor([example["context_range"] for example in examples]),
            _NULLS: torch.tensor([example["null_position"] for example in examples]),
        }
        return self.batch(examples, numbers, labels=labels, targets=len(examples), extras=extras)


def questions_of(dataset: Any) -> list[Question]:
    return [question for source in sources_of(dataset) for question in source.questions()]


class QuestionAnswering(TokenObjective):
    """Evaluation needs a dataset whose `questions()` returns a `Question` for each run of windows.

    With a `null_threshold`, a question may be left unanswered. The `n_best` spans of each window are predicted.
    """

    learning_rates = LearningRates(full=3e-5, adapters=3e-4)

    def __init__(self, *, max_answer_length: int, null_threshold: float | None = None, n_best: int = 1) -> None:
        super().__init__()
        self._max_answer_length = max_answer_length
        self.null_threshold = null_threshold
        self._n_best = n_best
        self._latest: list[tuple[Any, Sequence[Tensor]]] = []

    def collator(self, model: Any) -> WindowCollator:
        return WindowCollator()

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        logits = self._logits_by_window(model, batch)
        loss = -logits.log_softmax(2).gather(2, batch.labels[:, :, None]).sum() / 2
        if torch.is_grad_enabled():
            return LossOutput(loss, batch.targets)
        spans = best_spans(logits, batch.extras[_CONTEXTS], batch.extras[_NULLS], self._max_answer_length, self._n_best)
        return LossOutput(loss, batch.targets, spans, prediction_counts=[self._n_best] * len(logits))

    def metric_names(self) -> list[str]:
        return list(metrics.NAMES if self.null_threshold is None else metrics.NAMES_WITH_UNANSWERABLE)

    def dataset_metrics(self, predictions: Sequence[Tensor], dataset: Any) -> dict[str, Any]:
        self._latest = [*(each for each in self._latest if each[0] is not dataset), (dataset, predictions)]
        questions = questions_of(dataset)
        answers = best_answers(questions, predictions)
        return metrics.squad_metrics(answers, [question.references for question in questions], self.null_threshold)

    def latest_predictions(self, dataset: Any) -> Sequence[Tensor] | None:
        """Return each window's spans in the latest evaluation of this dataset, if there was one."""
        return next((predictions for own, predictions in self._latest if own is dataset), None)

    def _logits_by_window(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the shape (windows, 2, tokens), with -inf past each window's end.

        transformers' own loss takes its softmax over the padding too, and so depends on the rest of the batch.
        """
        rows, lengths = self.logits(model, batch).float(), batch.extras[COUNTS]
        padded = rows.new_full((len(lengths) * max(lengths), 2), -math.inf).index_copy(0, batch.extras[_SLOTS], rows)
        return padded.view(len(lengths), -1, 2).transpose(1, 2)
