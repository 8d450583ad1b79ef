"""The sequence-to-sequence objective: each target token's cross-entropy, given the source and the target so far."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch, Collator
from engines.errors import UsageError
from engines.kernels.attention.encoder_decoder import CALL_COST
from engines.kernels.attention.sdpa import without_cudnn
from engines.kernels.compiling import CompiledBlocks
from engines.kernels.cross_entropy import LogitTransform
from engines.kernels.offloading import ActivationOffload
from engines.models import transformers_adapter
from engines.models.overriding import overriding
from engines.objectives.base import LossOutput, Objective, fused_layers, perplexity
from engines.objectives.embedding_noise import EmbeddingNoise
from engines.objectives.fast_paths import FastPathChecker, is_allowed
from engines.objectives.model_errors import ModelErrors
from engines.objectives.packed_rows import pad_id_of
from engines.objectives.seq2seq import checks, packing
from engines.objectives.seq2seq.collator import Seq2SeqCollator, sources_and_targets
from engines.objectives.seq2seq.loss import fused_loss, plain_loss
from engines.optim.learning_rates import LearningRates
from engines.settings import Settings

logger = logging.getLogger(__name__)


class Seq2Seq(Objective):
    """Labels are smoothed only in training, so that an evaluation's loss can be compared with any other run's."""

    learning_rates = LearningRates(full=5e-5, adapters=5e-4)

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self._label_smoothing = label_smoothing
        self._is_packed = False
        self._fused: LogitTransform | None = None
        self._errors = ModelErrors()
        self._blocks = CompiledBlocks()
        self._dropping_layers: list[nn.Module] = []

    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        inner = transformers_adapter.inner_model(model)
        if inner is None or not (inner.config.is_encoder_decoder and inner.can_generate()):
            raise UsageError(f"{type(inner or model).__name__} is not an encoder-decoder that generates text.")
        checker, collator = FastPathChecker(inner), _collator_for(inner, device)
        if reason := checker.run(functools.partial(checks.check_own_loss, collator=collator)):
            logger.warning("The loss is the target's cross-entropy, and not the model's own: %s.", reason)

        def check_packing() -> str | None:
            if settings.torch_compile:
                return "--torch_compile would compile an encoder-decoder's blocks anew for each packed row"
            return checks.check_packing(checker.probe, collator)

        def check_fused_loss() -> str | None:
            found = checks.find_logit_transform(inner, checker.probe, collator)
            self._fused = found if isinstance(found, LogitTransform) else None
            return found if isinstance(found, str) else None

        self._is_packed = is_allowed("packing", settings.packing, "examples are padded", check_packing)
        is_allowed("fused_loss", settings.fused_loss, "the full logits are computed", check_fused_loss)
        self.layers = checker.checked_layers(fused_layers(model, settings, has_loss_fn=False), settings.fused_layers)
        self._blocks = CompiledBlocks.of(model, settings, device)
        self.offload = ActivationOffload.of(model, settings, device)
        self.noise = EmbeddingNoise.of([inner.get_encoder(), inner.get_decoder()], sources_and_targets, settings)
        self._errors = checker.errors
        self._dropping_layers = [module for module in inner.modules() if vars(module).get("layerdrop")]
        if self._dropping_layers:
            logger.info("LayerDrop is off: ranks that skipped different layers could not reduce their gradients.")
        check_padding = None if self._is_packed else functools.partial(checks.check_padding, collator=collator)
        return replace(collator, packed=self._is_packed, longest_shared=checker.longest_shared(check_padding))

    @property
    def fuses_loss(self) -> bool:
        """Whether the fused loss is used. Known after `prepare`."""
        return self._fused is not None

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        with self._errors.explained(), without_cudnn(), ExitStack() as stack:
            for module in self._dropping_layers:
                stack.enter_context(overriding(module, layerdrop=0.0))
            if self._is_packed:
                stack.enter_context(packing.applied(transformers_adapter.inner_model(model)))
            with self._layers_applied(self._blocks):
                yield

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        smoothing = self._label_smoothing if torch.is_grad_enabled() else 0.0
        with self._noise_applied(batch):
            if self._fused is None:
                return LossOutput(plain_loss(model, batch, smoothing), batch.targets)
            return LossOutput(fused_loss(model, batch, self._fused, smoothing), batch.targets)

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        return {"perplexity": perplexity(loss)}

    def metric_names(self) -> list[str]:
        return ["perplexity"]

    def identity(self) -> dict[str, Any]:
        return {"label_smoothing": self._label_smoothing}


def _collator_for(model: Any, device: torch.device) -> Seq2SeqCollator:
    head = model.get_output_embeddings()
    return Seq2SeqCollator(
        _decoder_start_id(model),
        pad_id=pad_id_of(model),
        call_cost=CALL_COST[device.type],
        source_vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", None),
        target_vocabulary=getattr(head, "out_features", None),
    )


def _decoder_start_id(model: Any) -> int | None:
    """Return the token that the model puts before a target, or None if it moves the target's last token there."""
    missing = UsageError(
        f"{type(model).__name__} has no token to start a target with. Set decoder_start_token_id and pad_token_id in "
        "its config.json."
    )
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        if (start := getattr(model.config, "decoder_start_token_id", None)) is None:
            raise missing
        return start
    try:
        first, second = model.prepare_decoder_input_ids_from_labels(torch.tensor([[11, 12], [11, 13]]))[:, 0].tolist()
    except (AttributeError, TypeError, ValueError) as error:
        raise missing from error
    return first if first == second else None
