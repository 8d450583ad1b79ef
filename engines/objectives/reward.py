"""The reward modelling objective: a classifier with one output learns to score a chosen text above a rejected one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from engines.data.batch import Batch, Collator
from engines.data.dataset import as_data
from engines.errors import UsageError
from engines.models import transformers_adapter
from engines.objectives.base import LossOutput, Objective
from engines.objectives.classification.collator import TextCollator
from engines.objectives.classification.objective import Prediction
from engines.objectives.dropout import DisabledDropout
from engines.optim.learning_rates import LearningRates
from engines.settings import Settings

_TEXTS = ("chosen_ids", "rejected_ids")


class Reward(Objective):
    """The Bradley-Terry loss. Examples have `chosen_ids` and `rejected_ids`, each a complete text, and maybe `margin`.

    A classifier's objective computes the scores, so its fast paths and their checks apply unchanged.
    """

    learning_rates = LearningRates(full=1e-4, adapters=3e-4, narrow=None)
    step_columns = 2

    def __init__(self, *, center_rewards_coefficient: float | None = None, disable_dropout: bool = True) -> None:
        self._centering, self._disables_dropout = center_rewards_coefficient or 0.0, disable_dropout
        # As a regressor's, the saved model's scores get no sigmoid from transformers' pipeline.
        self._scorer = Prediction(as_data([_text_example([0])], "a text"), problem_type="regression")
        self._dropout = DisabledDropout()

    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        if settings.activation_compression == "delta":
            raise UsageError("--activation_compression delta needs one text for each example, not a pair. Use direct.")
        inner = transformers_adapter.inner_model(model)
        name = type(inner or model).__name__
        texts = self._scorer.prepare(model, settings, device, has_collator=has_collator)
        if inner is not None and inner.config.num_labels != 1:
            raise UsageError(
                f"{name} has {inner.config.num_labels} outputs, but a reward model has one. Load it with num_labels=1."
            )
        if not isinstance(texts, TextCollator) or texts.longest_shared == 0:
            raise UsageError(
                f"{name} cannot be a reward model: a pair's texts run together, and it would let the padding of the "
                "shorter one change its score. Choose another model."
            )
        self.layers, self.tiles, self.offload = self._scorer.layers, self._scorer.tiles, self._scorer.offload
        self._dropout = DisabledDropout(model if self._disables_dropout else None)
        return PairCollator(texts, texts.packed, texts.longest_shared)

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        with self._dropout.applied(), self._scorer.active(model):
            yield

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        rewards = self._scorer.logits(model, batch).view(-1, 2)
        chosen, rejected = rewards.unbind(dim=1)
        losses = -logsigmoid(chosen - rejected - batch.labels)
        if self._centering:
            losses = losses + self._centering * (chosen + rejected).square()
        return LossOutput(losses.sum(), batch.targets, rewards.detach())

    def step_metrics(self, rows: Tensor) -> dict[str, Any]:
        chosen, rejected = rows.unbind(dim=1)
        values = (chosen > rejected).double().mean(), (chosen - rejected).mean(), rows.min(), rows.mean(), rows.max()
        return {name: value.item() for name, value in zip(self.metric_names(), values, strict=True)}

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        return {} if predictions is None else self.step_metrics(predictions.double())

    def metric_names(self) -> list[str]:
        return ["accuracy", "margin", "min_reward", "mean_reward", "max_reward"]

    def identity(self) -> dict[str, Any]:
        return {"center_rewards_coefficient": self._centering, "disable_dropout": self._disables_dropout}


@dataclass(frozen=True)
class PairCollator(Collator):
    """Gives `texts` each pair's chosen text and then its rejected one. A batch's labels are the pairs' margins."""

    texts: TextCollator
    packed: bool = False
    longest_shared: int | None = None

    @property
    def uses_dataset_lengths(self) -> bool:
        return self.packed

    def length(self, example: Any) -> int:
        lengths = [len(ids) for ids in _texts_of(example, "an example")]
        return sum(lengths) if self.packed else 2 * max(lengths)

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        texts: list[dict[str, Any]] = []
        margins = []
        for example, number in zip(examples, numbers, strict=True):
            texts += map(_text_example, _texts_of(example, f"example {number}"))
            margins.append(_margin_of(example, f"example {number}"))
        batch = self.texts.collate(texts, [number for number in numbers for _ in _TEXTS])
        return Batch(batch.inputs, torch.tensor(margins), len(examples), batch.tokens)

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        raise UsageError("a reward model's pairs cannot have a collate_fn or a data_collator. Pass the dataset itself.")


def _text_example(ids: Any) -> dict[str, Any]:
    """Return a classifier's example. Its label is a placeholder."""
    return {"input_ids": ids, "labels": 0.0}


def _texts_of(example: Any, place: str) -> list[Any]:
    if not isinstance(example, Mapping) or not all(key in example for key in _TEXTS):
        raise UsageError(f"{place} must be a dict with `chosen_ids` and `rejected_ids`, not {str(example)[:60]}.")
    return [example[key] for key in _TEXTS]


def _margin_of(example: Mapping[str, Any], place: str) -> float:
    margin = float(example.get("margin", 0.0))
    if not math.isfinite(margin):
        raise UsageError(f"the margin of {place} is {margin}. Give a finite number, or leave it out.")
    return margin
