"""The causal-LM objective: the cross-entropy of each labelled token, given the tokens before it."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from engines.layers.attention.sdpa import without_cudnn
from engines.layers.compiling import CompiledBlocks
from engines.models import transformers_adapter
from engines.objectives import attention
from engines.objectives.base import Batch, Collation, LossFn, Objective, Outcome, callers_loss, fused_layers, logits_of
from engines.objectives.causal_lm import checks
from engines.objectives.causal_lm.collation import TokenCollation
from engines.objectives.causal_lm.fused_loss import LogitShape, fused_loss
from engines.objectives.rope import LengthDependentRope
from engines.objectives.trial import Trial, is_allowed
from engines.settings import Settings


class CausalLM(Objective):
    def __init__(self, loss_fn: LossFn | None = None) -> None:
        self._loss_fn = loss_fn
        self._is_transformers = False
        self._shifts_labels = True
        self._swaps_attention = False
        self._rope = LengthDependentRope()
        self._fused: LogitShape | None = None
        self._blocks = CompiledBlocks()

    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collation:
        inner = transformers_adapter.inner_model(model)
        trial = Trial(inner)
        foreign = "the model is not one of transformers'" if inner is None else None
        collator = "the DataLoader's collate_fn makes the batches" if has_collator else None
        loss_fn = "loss_fn needs the logits" if self._loss_fn else None
        # What the caller's own choices rule out is no news. A loss_fn is given packed rows only if they are asked for.
        packing = settings.packing or (False if foreign or collator or loss_fn else settings.packing)
        fusing = settings.fused_loss or (False if foreign or loss_fn else settings.fused_loss)

        packed = is_allowed(
            "packing",
            packing,
            "examples are padded",
            lambda: foreign or collator or checks.packing_objection(trial.twin),
        )
        if is_allowed(
            "fused_loss",
            fusing,
            "the full logits are computed",
            lambda: foreign or loss_fn or checks.fused_loss_objection(trial.twin, inner.get_output_embeddings()),
        ):
            self._fused = LogitShape.of(inner.config.get_text_config())
        self.layers = trial.checked_layers(fused_layers(model, settings, self._loss_fn), settings.fused_layers)
        self._blocks = CompiledBlocks.of(model, settings, device)
        if inner is None:
            return TokenCollation()
        self._is_transformers, self._rope = True, trial.rope
        if self._loss_fn is None:
            self._shifts_labels = trial.finds(checks.shifts_labels, otherwise=True)
        # transformers' FlashAttention keeps documents apart by itself.
        self._swaps_attention = packed and "flash" not in transformers_adapter.attention_of(inner)
        longest_shared = trial.longest_shared(None if packed or has_collator else checks.padding_objection)
        return TokenCollation(packed, getattr(inner.config.get_text_config(), "vocab_size", None), longest_shared)

    @property
    def fuses_loss(self) -> bool:
        """Known once it is prepared."""
        return self._fused is not None

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        packed = transformers_adapter.using_attention(model, attention.NAME) if self._swaps_attention else nullcontext()
        with (
            packed,
            without_cudnn(),
            self._rope.applied(),
            self._blocks.applied() as compiled,
            self.layers.applied(except_for=compiled),
        ):
            yield

    def outcome(self, model: nn.Module, batch: Batch) -> Outcome:
        inputs = {**batch.inputs, "use_cache": False}
        if self._fused is not None:
            return Outcome(fused_loss(model, inputs, batch, self._fused), batch.targets)
        if self._is_transformers and self._shifts_labels and self._loss_fn is None and batch.targets:
            return Outcome(model(**inputs, labels=batch.labels).loss.float() * batch.targets, batch.targets)
        outputs = model(**inputs) if self._is_transformers else _call(model, batch.inputs)
        if self._loss_fn is not None:
            return callers_loss(self._loss_fn, outputs, batch, model)
        logits = logits_of(outputs).flatten(0, -2).index_select(0, batch.extras["positions"])
        loss = nn.functional.cross_entropy(logits.float(), batch.extras["answers"], reduction="sum")
        return Outcome(loss, batch.targets)

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        return {} if self._loss_fn else {"perplexity": math.inf if loss > 700 else math.exp(loss)}

    def metric_names(self) -> list[str]:
        return list(self.metrics(0.0, None))


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """Any module that takes ids first. Padding is on the right, where a causal model needs no mask to ignore it."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    others = {
        name: value for name, value in inputs.items() if name != "input_ids" and (takes_any or name in parameters)
    }
    return model(inputs["input_ids"], **others)
