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
from engines.objectives.question_answering.answers import best_answers, best_spans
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


class QuestionAnswering(TokenObjective):
    """Evaluation needs a dataset whose `questions()` returns a `Question` for each run of windows.

    With a `null_threshold`, a question may be left unanswered.
    """

    learning_rates = LearningRates(full=3e-5, adapters=3e-4)

    def __init__(self, *, max_answer_length: int, null_threshold: float | None = None) -> None:
        super().__init__()
        self._max_answer_length = max_answer_length
        self._null_threshold = null_threshold
        self._latest: tuple[Any, list[tuple[str, str]]] | None = None

    def collator(self, model: Any) -> WindowCollator:
        return WindowCollator()

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        logits = self._logits_by_window(model, batch)
        loss = -logits.log_softmax(2).gather(2, batch.labels[:, :, None]).sum() / 2
        if torch.is_grad_enabled():
            return LossOutput(loss, batch.targets)
        spans = best_spans(logits, batch.extras[_CONTEXTS], batch.extras[_NULLS], self._max_answer_length)
        return LossOutput(loss, batch.targets, spans, prediction_counts=[1] * len(spans))

    def metric_names(self) -> list[str]:
        return list(metrics.NAMES if self._null_threshold is None else metrics.NAMES_WITH_UNANSWERABLE)

    def dataset_metrics(self, predictions: Sequence[Tensor], dataset: Any) -> dict[str, Any]:
        questions = [question for source in sources_of(dataset) for question in source.questions()]
        answers = best_answers(questions, predictions)
        texts = ("" if answer.is_withheld(self._null_threshold) else answer.text for answer in answers)
        self._latest = dataset, [(question.id, text) for question, text in zip(questions, texts, strict=True)]
        return metrics.squad_metrics(answers, [question.references for question in questions], self._null_threshold)

    def predicted_answers(self, dataset: Any) -> list[tuple[str, str]] | None:
        """Return each question's id and answer, if the latest evaluation was of this dataset."""
        return self._latest[1] if self._latest is not None and self._latest[0] is dataset else None

    def _logits_by_window(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the shape (windows, 2, tokens), with -inf past each window's end.

        transformers' own loss takes its softmax over the padding too, and so depends on the rest of the batch.
        """
        rows, lengths = self.logits(model, batch).float(), batch.extras[COUNTS]
        padded = rows.new_full((len(lengths) * max(lengths), 2), -math.inf).index_copy(0, batch.extras[_SLOTS], rows)
        return padded.view(len(lengths), -1, 2).transpose(1, 2)
