"""The masked-LM objective: the cross-entropy of each chosen token, given the corrupted text around it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from engines.data.batch import Batch
from engines.data.sampler import Draw
from engines.kernels import linear
from engines.kernels.cross_entropy import LogitTransform, aligned, linear_cross_entropy, logit_chunks, token_losses
from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs
from engines.models import transformers_adapter
from engines.models.overriding import overriding
from engines.objectives.base import LossOutput, logits_of, perplexity, refuse_unknown_tokens
from engines.objectives.fast_paths import FastPathChecker, is_allowed
from engines.objectives.masked_lm.masking import Masked, Masking
from engines.objectives.tokens.collator import COUNTS, TokenCollator, integers
from engines.objectives.tokens.objective import TokenObjective
from engines.optim.learning_rates import LearningRates
from engines.settings import Settings


@dataclass(frozen=True, kw_only=True)
class MaskingCollator(TokenCollator):
    """Examples are dicts with the uncorrupted `input_ids`."""

    masking: Masking
    seed: int | None = None
    """None in evaluation."""

    def for_evaluation(self) -> "MaskingCollator":
        return replace(self, seed=None)

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        return self.collate_draws(examples, [Draw(slot, number, epoch=0) for slot, number in enumerate(numbers)])

    def collate_draws(self, examples: Sequence[Any], draws: Sequence[Draw]) -> Batch:
        masked = list(map(self._masked, examples, draws))
        labels = torch.from_numpy(np.concatenate([each.labels for each in masked]))
        return self.batch(
            [{"input_ids": each.input_ids} for each in masked],
            [draw.example for draw in draws],
            labels=labels,
            targets=len(labels),
            chosen=[each.positions for each in masked],
        )

    def _masked(self, example: Any, draw: Draw) -> Masked:
        ids = integers(example["input_ids"])
        refuse_unknown_tokens(ids, len(self.masking.is_ordinary), draw.example)
        if self.seed is None:
            return self.masking.for_evaluation(ids.numpy())
        return self.masking.for_training(ids.numpy(), self.seed, draw.epoch, draw.example)


class MaskedLM(TokenObjective):
    learning_rates = LearningRates(full=5e-5)
    chooses_tokens = True

    def __init__(self, masking: Masking) -> None:
        super().__init__()
        self._masking = masking
        self.fuses_loss = False
        """Known after `prepare`."""

    def collator(self, model: Any) -> MaskingCollator:
        return MaskingCollator(masking=self._masking)

    def prepare(
        self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool
    ) -> TokenCollator:
        collator = super().prepare(model, settings, device, has_collator=has_collator)
        assert isinstance(collator, MaskingCollator)
        return replace(collator, seed=settings.seed)

    def _choose_loss(self, inner: Any, checker: FastPathChecker, settings: Settings) -> None:
        def check() -> str | None:
            if self.rows.selects_after is None:
                return f"the head of {type(inner).__name__} cannot be shown the masked tokens alone"
            return _check_output_layer(inner, checker.probe)

        fallback = "every token gets logits" if self.rows.selects_after is None else "the logits are held at once"
        self.fuses_loss = is_allowed("fused_loss", settings.fused_loss, fallback, check)

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        if torch.is_grad_enabled():
            return LossOutput(self._training_loss(model, batch), batch.targets)
        if self.fuses_loss:
            scores = self._in_place_of_output_layer(model, batch, _scores_by_chunk)
        else:
            scores = _scores(self.logits(model, batch).to(torch.float32, copy=True), batch.labels)
        loss, hits = scores.sum(dim=0)
        # Only the sums over a set matter, so the first example's row holds those of the micro-batch.
        counts = hits.new_zeros(len(batch.extras[COUNTS]), 2)
        counts[0, 0] = hits
        counts[0, 1].fill_(batch.targets)
        return LossOutput(loss, batch.targets, counts)

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        hits, targets = (0, 0) if predictions is None else predictions.double().sum(dim=0).tolist()
        return {"perplexity": perplexity(loss), "accuracy": hits / targets if targets else math.nan}

    def metric_names(self) -> list[str]:
        return list(self.metrics(0.0, None))

    def identity(self) -> dict[str, Any]:
        return self._masking.identity()

    def _training_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.fuses_loss:
            return self._in_place_of_output_layer(model, batch, _fused_loss).reshape(())
        return functional.cross_entropy(self.logits(model, batch).float(), batch.labels, reduction="sum")

    def _in_place_of_output_layer(
        self, model: nn.Module, batch: Batch, function: Callable[[Tensor, nn.Linear, Tensor], Tensor]
    ) -> Tensor:
        """Return the rows of `function`, which runs inside that layer's call, where ZeRO-3 has gathered its weight."""
        layer = transformers_adapter.inner_model(model).get_output_embeddings()
        with overriding(layer, forward=lambda hidden: function(hidden.flatten(0, -2), layer, batch.labels)[None]):
            return self.logits(model, batch)


def _check_output_layer(model: Any, probe: Any) -> str | None:
    """The logits must be the output layer's very result: a bias that is added later may be zero in the probe model."""
    name = type(model).__name__
    # An adapter may have replaced the real model's output layer.
    if type(layer := model.get_output_embeddings()) is not nn.Linear:
        return f"the output layer of {name} is a {type(layer).__name__}, not a plain Linear"
    (ids,), marker = documents(probe, (LONGEST_DOCUMENT,)), torch.tensor([[[100.0]]])
    with overriding(probe.get_output_embeddings(), forward=lambda _: marker):
        logits = logits_of(probe(**plain_inputs(probe, ids)))
    is_untouched = logits is marker and marker.item() == 100
    return None if is_untouched else f"the logits of {name} are not simply the result of its output layer"


def _fused_loss(hidden: Tensor, layer: nn.Linear, labels: Tensor) -> Tensor:
    return linear_cross_entropy(hidden, layer.weight, layer.bias, labels, LogitTransform()).reshape(1, 1)


def _scores_by_chunk(hidden: Tensor, layer: nn.Linear, labels: Tensor) -> Tensor:
    dtype, scores = linear.compute_dtype(layer.weight), hidden.new_empty(len(hidden), 2, dtype=torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        weight = aligned(layer.weight.to(dtype))
        for rows, _, logits in logit_chunks(hidden.to(dtype), weight, layer.bias, len(layer.weight)):
            scores[rows] = _scores(logits, labels[rows])
    return scores


def _scores(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each token's loss, and whether it is the model's first choice. `logits` is overwritten."""
    hits = logits.argmax(dim=1) == labels
    return torch.stack([token_losses(logits, labels, LogitTransform(), leaves_gradient=False), hits.float()], dim=1)
