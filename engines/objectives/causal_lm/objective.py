"""The causal-LM objective: the cross-entropy of each labelled token, given the tokens before it."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from engines.data import IGNORE_INDEX
from engines.data.batch import EXAMPLE_LENGTHS, Batch, Collator
from engines.errors import UsageError
from engines.kernels.attention.packed import PACKED_ATTENTION
from engines.kernels.attention.sdpa import without_cudnn
from engines.kernels.attention.ulysses import SequenceGroup
from engines.kernels.compiling import CompiledBlocks
from engines.kernels.cross_entropy import LogitTransform, fused_loss
from engines.kernels.log_probs import token_log_probs
from engines.kernels.offloading import ActivationOffload
from engines.models import transformers_adapter
from engines.objectives.base import LossOutput, Objective, fused_layers, logits_of, perplexity
from engines.objectives.causal_lm import checks, slicing
from engines.objectives.causal_lm.collator import TokenCollator, shifted
from engines.objectives.custom_loss import CustomLoss, LossFn, OwnLoss
from engines.objectives.custom_metrics import CustomMetrics
from engines.objectives.embedding_noise import EmbeddingNoise, texts_of_inputs
from engines.objectives.fast_paths import FastPathChecker, is_allowed
from engines.objectives.model_errors import ModelErrors
from engines.objectives.rope import LengthDependentRope
from engines.settings import Settings

logger = logging.getLogger(__name__)


class CausalLM(Objective):
    _texts = staticmethod(texts_of_inputs)

    def __init__(self, loss_fn: LossFn | None = None, custom_metrics: CustomMetrics | None = None) -> None:
        self._loss_fn = None if loss_fn is None else CustomLoss(loss_fn, is_causal_lm=True)
        self.custom_metrics = custom_metrics
        self._own_loss = OwnLoss()
        self._shifts_labels = False
        self._is_transformers = False
        self._uses_transformers_loss = False
        self._swaps_attention = False
        self._needs_token_types = False
        self._rope = LengthDependentRope()
        self._errors = ModelErrors()
        self._fused: LogitTransform | None = None
        self._blocks = CompiledBlocks()

    def prepare(self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool) -> Collator:
        inner = transformers_adapter.inner_model(model)
        checker = FastPathChecker(inner)
        self._check_is_causal(model, inner, lambda: checker.probe)
        not_transformers = "the model is not one of transformers'" if inner is None else None
        custom_collator = "the caller's collator makes the batches" if has_collator else None
        loss_fn = "loss_fn needs the logits" if self._loss_fn else None
        is_sliced = settings.sequence_parallel_size > 1
        if is_sliced:
            self._check_slicing(settings, checker, not_transformers or custom_collator)
        # No warning for what the caller's own choices rule out. A loss_fn gets packed rows only with --packing.
        packing, fusing = settings.packing, settings.fused_loss
        if packing is None and (not_transformers or custom_collator or loss_fn):
            packing = False
        if fusing is None and (not_transformers or loss_fn):
            fusing = False

        packed = is_allowed(
            "packing",
            packing,
            "examples are padded",
            lambda: not_transformers or custom_collator or checks.check_packing(checker.probe),
        )
        self._uses_transformers_loss = not (not_transformers or loss_fn) and _has_usable_loss(checker)

        def check_fused_loss() -> str | None:
            own = self._uses_transformers_loss
            found = not_transformers or loss_fn or checks.find_logit_transform(inner, checker, uses_own_loss=own)
            self._fused = found if isinstance(found, LogitTransform) else None
            return found if isinstance(found, str) else None

        is_allowed("fused_loss", fusing, "the full logits are computed", check_fused_loss)
        layers = fused_layers(model, settings, has_loss_fn=self._loss_fn is not None)
        self.layers = checker.checked_layers(layers, settings.fused_layers)
        self._blocks = CompiledBlocks.of(model, settings, device)
        self.tiles = checker.tiled_mlps(model, settings, device, has_loss_fn=self._loss_fn is not None)
        self.offload = ActivationOffload.of(model, settings, device)
        self.noise = EmbeddingNoise.of([model], self._texts, settings)
        if inner is None:
            self._own_loss = OwnLoss(model, is_replaced=self._loss_fn is not None)
            if self._loss_fn is None and self._own_loss.takes_labels:
                self._align_own_loss(model)
            return self._collator(TokenCollator(), model, checker)
        self._is_transformers, self._rope, self._errors = True, checker.rope, checker.errors
        self._needs_token_types = checks.needs_token_types(inner, checker)
        # transformers' FlashAttention keeps documents apart by itself, but knows nothing of other ranks' slices.
        attention = transformers_adapter.attention_of(inner)
        if is_sliced and "flash" in attention:
            logger.info("Sequence parallelism uses torch's variable-length attention kernel in place of %s.", attention)
        self._swaps_attention = is_sliced or (packed and "flash" not in attention)
        longest_shared = checker.longest_shared(None if packed or has_collator else checks.check_padding)
        vocab_size = getattr(inner.config.get_text_config(), "vocab_size", None)
        return self._collator(TokenCollator(packed, vocab_size, longest_shared), model, checker)

    @property
    def fuses_loss(self) -> bool:
        """Whether the fused loss is used. Known after `prepare`."""
        return self._fused is not None

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        packed = (
            transformers_adapter.using_attention(model, PACKED_ATTENTION) if self._swaps_attention else nullcontext()
        )
        with (
            self._errors.explained(),
            packed,
            without_cudnn(),
            self._rope.applied(),
            self._layers_applied(self._blocks),
        ):
            yield

    def slice_of(self, batch: Batch, group: SequenceGroup) -> Batch:
        """Return this rank's slice of a batch on the host. `compute_loss` on it is collective, and gives the row's."""
        return slicing.with_own_labels(self._slice_of_tokens(batch, group))

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        with self._noise_applied(batch):
            return self._next_token_loss(model, batch)

    def _next_token_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        inputs = self._inputs(batch)
        metrics = None if torch.is_grad_enabled() else self.custom_metrics
        if self._fused is not None and metrics is None:
            return slicing.row_loss(LossOutput(fused_loss(model, inputs, batch, self._fused), batch.targets), batch)
        output, outputs = self._with_outputs(model, inputs, batch)
        if metrics is None:
            return slicing.row_loss(output, batch)
        if isinstance(outputs, Mapping) and "logits" not in outputs:
            raise UsageError("compute_metrics needs the model's logits, but it returns only a loss.")
        return output._replace(outputs=_by_example(metrics.kept(logits_of(outputs), batch.labels), batch))

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        if self._loss_fn is not None:
            return {}
        if predictions is not None:
            total, count = predictions.double().sum(dim=0)
            loss = float(total / count)
        return {"perplexity": perplexity(loss)}

    def metric_names(self) -> list[str]:
        return list(self.metrics(0.0, None))

    def _collator(self, tokens: TokenCollator, model: nn.Module, checker: FastPathChecker) -> Collator:
        """For a subclass whose examples are not single texts. `tokens` says how texts can be batched."""
        return tokens

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = {**batch.inputs, "use_cache": False}
        if self._needs_token_types and checks.TOKEN_TYPES not in inputs:
            inputs[checks.TOKEN_TYPES] = torch.zeros_like(inputs["input_ids"])
        return inputs

    def _slice_of_tokens(self, batch: Batch, group: SequenceGroup) -> Batch:
        # The fused loss reads no labels, and a spare token costs each layer a few copies.
        has_spare_token = self._fused is None or self._rope.limit is not None
        return slicing.slice_batch(batch, group, has_spare_token=has_spare_token)

    def _token_log_probs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the log-probability of each of the complete batch's `next_tokens`, for a subclass's loss."""
        inputs, positions, next_tokens = self._inputs(batch), batch.extras["positions"], batch.extras["next_tokens"]
        if self._fused is not None:
            return slicing.row_values(token_log_probs(model, inputs, positions, next_tokens, self._fused), batch)
        outputs = model(**inputs) if self._is_transformers else _call(model, batch.inputs)
        logits = logits_of(outputs).flatten(0, -2).index_select(0, positions)
        return slicing.row_values(-nn.functional.cross_entropy(logits.float(), next_tokens, reduction="none"), batch)

    def _with_outputs(self, model: nn.Module, inputs: dict[str, Any], batch: Batch) -> tuple[LossOutput, Any]:
        if self._uses_transformers_loss and batch.targets:
            outputs = model(**inputs, labels=batch.labels)
            return LossOutput(outputs.loss.float() * batch.targets, batch.targets), outputs
        if self._is_transformers:
            outputs = model(**inputs)
        else:
            labels = shifted(batch.labels) if self._shifts_labels else batch.labels
            outputs = _call(model, {**batch.inputs, **self._own_loss.keywords(labels)})
        mean, others = self._own_loss.split(outputs)
        if self._loss_fn is not None:
            return self._loss_fn.compute_loss(others if self._loss_fn.is_criterion else outputs, batch, model), others
        outputs = others
        has_logits = not isinstance(outputs, Mapping) or "logits" in outputs
        if mean is None and not has_logits:
            raise UsageError("the model must return its logits: alone, first in a tuple, or as `logits`.")
        # A mean over no targets is NaN, and must count for nothing.
        if mean is None or (has_logits and not batch.targets):
            return LossOutput(_cross_entropy(outputs, batch), batch.targets), outputs
        if torch.is_grad_enabled() or not has_logits:
            return LossOutput(mean * batch.targets, batch.targets), outputs
        # The model's loss may have other terms, which are no part of the perplexity.
        sums = mean.new_zeros(len(batch.labels), 2)
        sums[0, 0], sums[0, 1] = _cross_entropy(outputs, batch), batch.targets
        return LossOutput(mean * batch.targets, batch.targets, sums), outputs

    def _align_own_loss(self, model: nn.Module) -> None:
        """Make a plain module's own loss predict the next token, whether or not the module shifts its labels."""
        own_loss, name = OwnLoss(model), type(model).__name__

        def loss_of(probe: nn.Module, ids: Tensor, labels: Tensor) -> Tensor | None:
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **own_loss.keywords(labels)}
            return own_loss.split(_call(probe, inputs))[0]

        found = checks.needs_shifted_labels(model, loss_of)
        if isinstance(found, str):
            logger.warning(
                "The loss is the next token's cross-entropy, and not %s's own, which could not be checked for shifting "
                "its labels: %s. For another loss, pass a loss_fn.",
                name,
                found,
            )
            self._own_loss = OwnLoss(model, is_replaced=True)
        elif found:
            logger.info("%s's loss does not shift its labels, so it is given each position's next token.", name)
            self._shifts_labels = True

    def _check_slicing(self, settings: Settings, checker: FastPathChecker, not_packed: str | None) -> None:
        """Refuse sequence parallelism, unless rows are packed and nothing but attention needs a complete one."""

        def check() -> str | None:
            if self._loss_fn is not None:
                return "loss_fn would get the logits of only a slice of the tokens"
            if self.custom_metrics is not None:
                return "compute_metrics would get the logits of only a slice of the tokens"
            if settings.packing is False:
                return "it slices packed rows, and --packing is false"
            return not_packed or checks.check_packing(checker.probe) or slicing.check_slicing(checker.probe)

        is_allowed("sequence_parallel_size", True, "for long examples try --gradient_checkpointing", check)

    def _check_is_causal(self, model: nn.Module, inner: Any, probe: Callable[[], nn.Module]) -> None:
        """Refuse a model that is not causal, unless a `loss_fn` sees all its outputs.

        Such a loss may serve any task, and no perplexity is reported with it.
        """
        if self._loss_fn is not None and not self._loss_fn.is_criterion:
            return
        if inner is not None:
            checks.refuse_non_causal_class(inner)
        checks.refuse_non_causal_outputs(
            type(inner or model).__name__,
            probe if inner is not None else lambda: model,
            lambda module, ids: logits_of(_call(module, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})),
        )


def _has_usable_loss(checker: FastPathChecker) -> bool:
    if reason := checker.run(checks.check_own_loss):
        logger.warning("The loss is the next token's cross-entropy, and not the model's own: %s.", reason)
    return reason is None


def _cross_entropy(outputs: Any, batch: Batch) -> Tensor:
    logits = logits_of(outputs).flatten(0, -2).index_select(0, batch.extras["positions"])
    return nn.functional.cross_entropy(logits.float(), batch.extras["next_tokens"], reduction="sum")


def _by_example(logits: Tensor, batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Return each example's logits and labels, unpacked and unpadded. No document's first label is predicted."""
    labels, mask, positions = batch.labels.cpu(), batch.inputs.get("attention_mask"), batch.inputs.get("position_ids")
    if mask is not None and mask.shape == labels.shape:
        is_real = mask.bool().cpu()
        examples = [(logits[row, real], labels[row, real]) for row, real in enumerate(is_real)]
    elif positions is not None and positions.shape == labels.shape and len(labels) == 1:
        starts = (positions[0] == 0).nonzero()[1:, 0].tolist()
        examples = list(zip(logits[0].tensor_split(starts), labels[0].tensor_split(starts), strict=True))
    else:
        examples = list(zip(logits, labels, strict=True))
    examples = [(own, nn.functional.pad(own_labels[1:], (1, 0), value=IGNORE_INDEX)) for own, own_labels in examples]
    if (lengths := batch.extras.get(EXAMPLE_LENGTHS)) is None:
        return examples
    all_logits, all_labels = (torch.cat(documents).split(lengths) for documents in zip(*examples, strict=True))
    return list(zip(all_logits, all_labels, strict=True))


def _call(model: nn.Module, inputs: dict[str, Any]) -> Any:
    """Call any module that takes ids first. Padding is on the right, so a causal model needs no mask to ignore it."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    others = {
        name: value for name, value in inputs.items() if name != "input_ids" and (takes_any or name in parameters)
    }
    return model(inputs["input_ids"], **others)
