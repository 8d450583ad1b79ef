"""The classification objective: any module's logits against a label for each example."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch, map_tensors
from engines.data.dataset import Data
from engines.errors import UsageError
from engines.kernels.attention.sdpa import without_cudnn
from engines.kernels.compiling import CompiledBlocks
from engines.kernels.offloading import ActivationOffload
from engines.models import transformers_adapter
from engines.objectives.base import LossOutput, Objective, fused_layers, logits_of
from engines.objectives.classification.collator import HostLabels, StackingCollator, TextCollator
from engines.objectives.classification.examples import keywords_of, take_apart
from engines.objectives.classification.packing import Packing, find_packing
from engines.objectives.classification.problem_types import ProblemType
from engines.objectives.classification.problems import Problem, checked_problem, problem_type_of
from engines.objectives.custom_loss import CustomLoss, LossFn, OwnLoss
from engines.objectives.custom_metrics import CustomMetrics
from engines.objectives.fast_paths import FastPathChecker, is_allowed
from engines.objectives.model_errors import ModelErrors
from engines.objectives.packed_rows import pad_id_of
from engines.objectives.rope import LengthDependentRope
from engines.settings import Settings

logger = logging.getLogger(__name__)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_EXAMPLES_COMPARED = 64
_TOKEN_COLUMNS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "global_attention_mask"}


class Classification(Objective):
    """The classification loss. The first example of `data` decides the examples' form and what the labels mean."""

    _problem: Problem

    def __init__(
        self,
        data: Data,
        loss_fn: LossFn | None = None,
        *,
        problem_type: ProblemType | None = None,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        custom_metrics: CustomMetrics | None = None,
    ) -> None:
        self._has_loss_options = class_weights is not None or bool(label_smoothing)
        if loss_fn is not None and self._has_loss_options:
            raise UsageError("loss_fn replaces the loss that class_weights and label_smoothing shape. Pass only one.")
        self._data, self._loss_fn = data, None if loss_fn is None else CustomLoss(loss_fn)
        self.custom_metrics = custom_metrics
        self._own_loss = OwnLoss()
        self._problem_type, self._class_weights, self._label_smoothing = problem_type, class_weights, label_smoothing
        self._packing: Packing | None = None
        self._rope = LengthDependentRope()
        self._errors = ModelErrors()
        self._keywords: dict[str, Any] = {}
        self._has_tokens = False
        self._blocks = CompiledBlocks()

    def prepare(
        self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool
    ) -> StackingCollator:
        inner = transformers_adapter.inner_model(model)
        if inner is not None and self._loss_fn is None:
            _check_is_classifier(inner)
        stacking = StackingCollator(keywords_of(inner or model, only_named=inner is not None))
        if inner is not None and "use_cache" in (stacking.keywords or ()):
            self._keywords = {"use_cache": False}
        first = self._first_batch(stacking, settings.seed)
        self._choose_problem(model, inner, first.labels)
        self._own_loss = OwnLoss(model, is_replaced=self._loss_fn is not None or self._has_loss_options)
        stacking = replace(stacking, problem=None if self._loss_fn or self._own_loss.takes_labels else self._problem)
        # A caller's collator is given the batches that it would be given by its DataLoader.
        columns = [] if self._data.collate_fn else _token_columns(first.inputs, stacking.keywords)
        self._has_tokens = isinstance(first.inputs, dict) and "input_ids" in first.inputs
        checker = FastPathChecker(inner if self._has_tokens else None)
        self._rope, self._errors = checker.rope, checker.errors
        self._choose_packing(inner, checker, columns, settings.packing, has_collator)
        self.layers = fused_layers(model, settings, has_loss_fn=self._loss_fn is not None)
        self._blocks = CompiledBlocks.of(model, settings, device)
        self.tiles = checker.tiled_mlps(model, settings, device, has_loss_fn=self._loss_fn is not None)
        self.offload = ActivationOffload.of(model, settings, device)
        if not columns:
            if inner is not None and self._has_tokens and self._needs_padding(stacking, settings.seed):
                message = "Each example runs in a micro-batch of its own, which is slower: %s takes no attention mask."
                logger.warning(message, type(inner).__name__)
                return replace(stacking, longest_shared=0)
            return stacking
        collator = self._text_collator(inner, stacking)
        # With a loss_fn the model may have any outputs, and the loss may need several examples at once.
        if self._loss_fn is not None:
            return replace(collator, longest_shared=checker.longest_shared(None))
        self.layers = checker.checked_layers(self.layers, settings.fused_layers)
        check_padding = None if collator.packed else collator.check_padding
        return replace(collator, longest_shared=checker.longest_shared(check_padding))

    @contextmanager
    def active(self, model: nn.Module) -> Iterator[None]:
        packed = self._packing.applied(transformers_adapter.inner_model(model)) if self._packing else nullcontext()
        # Images all have one shape, which is where cuDNN's attention pays.
        backends = without_cudnn() if self._has_tokens else nullcontext()
        with (
            self._errors.explained(),
            packed,
            backends,
            self._rope.applied(),
            self._layers_applied(self._blocks),
            _single_example_batch_norm(model),
        ):
            yield

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        return self.loss_from_outputs(self._forward(model, batch), model, batch)

    def loss_from_outputs(self, outputs: Any, model: nn.Module, batch: Batch) -> LossOutput:
        """Compute the loss from the model's outputs, which may come from another process."""
        is_eval = not torch.is_grad_enabled()
        mean, others = self._own_loss.split(outputs)
        logits = _logit_rows(others, len(batch.labels))
        if self._loss_fn is not None:
            result = self._loss_fn.compute_loss(others if self._loss_fn.is_criterion else outputs, batch, model)
        elif mean is not None:
            result = LossOutput(mean * batch.targets, batch.targets)
        else:
            result = self._default_loss(logits, batch, is_eval)
        # A custom loss may serve a task that the built-in metrics do not fit.
        lacks_predictions = is_eval and result.predictions is None
        if lacks_predictions and logits is not None and self._problem.can_score(logits, batch.labels):
            result = result._replace(predictions=self._problem.predictions(logits, batch.labels))
        if not is_eval or self.custom_metrics is None:
            return result
        kept = self.custom_metrics.kept(_logits_by_example(others, len(batch.labels)), batch.labels)
        return result._replace(outputs=list(zip(kept, batch.labels.cpu(), strict=True)))

    def metrics(self, loss: float, predictions: Tensor | None) -> dict[str, Any]:
        return {} if predictions is None else self._problem.metrics(predictions)

    def metric_names(self) -> list[str]:
        return self._problem.metric_names()

    def identity(self) -> dict[str, Any]:
        return {
            "problem_type": self._problem_type,
            "the classes": self._problem.names,
            "class_weights": self._problem.class_weights,
            "label_smoothing": self._problem.label_smoothing,
        }

    def _default_loss(self, logits: Tensor | None, batch: Batch, is_eval: bool) -> LossOutput:
        problem = self._problem
        if logits is None:
            raise UsageError(
                "the model must return logits of shape (examples, classes): alone, first in a tuple, or as `logits`. "
                "For any other output, pass a loss_fn."
            )
        labels = problem.shaped(batch.labels)
        # The labels of a model that takes them were not checked on the host.
        if self._own_loss.takes_labels or logits.shape[1] != len(problem.names):
            problem.check_class_count(logits.shape[1])
            on_host: HostLabels = batch.extras["labels"]
            replace(on_host, labels=problem.shaped(on_host.labels)).check(problem, logits.shape[1])
        if not is_eval:
            targets = problem.weight(labels) if self._own_loss.takes_labels else batch.targets
            return LossOutput(problem.loss(logits, labels), targets)
        # With no weights and no smoothing, an evaluation's loss can be compared with any other run's.
        loss = replace(problem, class_weights=None, label_smoothing=0.0).loss(logits, labels)
        return LossOutput(loss, len(logits), problem.predictions(logits, labels))

    def _forward(self, model: nn.Module, batch: Batch) -> Any:
        # ZeRO has no autocast: there the weights themselves are in 16 bits, and the inputs must be too.
        weights = (p.dtype for p in model.parameters() if p.is_floating_point())
        dtype = torch.float32 if torch.is_autocast_enabled(batch.labels.device.type) else next(weights, torch.float32)
        inputs = map_tensors(batch.inputs, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        labels = self._own_loss.keywords(batch.labels)
        return model(**{**self._keywords, **inputs, **labels}) if isinstance(inputs, dict) else model(*inputs, **labels)

    def _first_batch(self, stacking: StackingCollator, seed: int) -> Batch:
        example = self._data.read(0, seed, epoch=0)
        if self._data.collate_fn is not None:
            return stacking.from_collated(self._data.collate_fn([example]), [0])
        batch = stacking.collate([example], [0])
        given, _ = take_apart(example, "example 0")
        if isinstance(batch.inputs, dict) and (unused := [key for key in given if key not in batch.inputs]):
            logger.info("The model does not take the examples' %s.", ", ".join(unused))
        return batch

    def _needs_padding(self, stacking: StackingCollator, seed: int) -> bool:
        """Whether the first examples differ in length, for a model that takes no attention mask, such as FNet."""
        if self._data.collate_fn is not None or stacking.keywords is None or "attention_mask" in stacking.keywords:
            return False
        numbers = range(min(len(self._data), _EXAMPLES_COMPARED))
        batches = (stacking.collate([self._data.read(number, seed, epoch=0)], [number]) for number in numbers)
        return len({batch.inputs["input_ids"].shape for batch in batches}) > 1

    def _choose_problem(self, model: nn.Module, inner: Any, labels: Tensor) -> None:
        names = _class_names(model, inner, self._data.dataset)
        stated = self._problem_type or (inner.config.problem_type if inner is not None else None)
        self._problem_type = stated or problem_type_of(labels, len(names) or None)
        self._problem = checked_problem(self._problem_type, names, self._class_weights, self._label_smoothing)
        if inner is not None and self._loss_fn is None:
            # As transformers does on its first labelled batch, so that the saved model says what its outputs mean.
            inner.config.problem_type = self._problem_type

    def _choose_packing(
        self, inner: Any, checker: FastPathChecker, columns: Sequence[str], asked: bool | None, has_collator: bool
    ) -> None:
        reason = None
        if has_collator:
            reason = "the caller's collator makes the batches"
        elif inner is None:
            reason = "the model is not one of transformers'"
        elif not columns:
            reason = "the examples are not tokens"

        def check() -> str | None:
            found = reason or find_packing(inner, checker, columns)
            self._packing = found if isinstance(found, Packing) else None
            return found if isinstance(found, str) else None

        # No warning for what the caller's own choices rule out. A custom loss may read the packed hidden states.
        if asked is None and (reason or self._loss_fn or self._own_loss.takes_labels):
            asked = False
        is_allowed("packing", asked, "examples are sorted by length and padded", check)

    def _text_collator(self, inner: Any, stacking: StackingCollator) -> TextCollator:
        if inner is None:
            return TextCollator(stacking.keywords, stacking.problem, trims=False)
        config = inner.config.get_text_config()
        return TextCollator(
            stacking.keywords,
            stacking.problem,
            pad_id=pad_id_of(inner),
            # XLNet's head reads a row's last position, whatever is there.
            padding_side="left" if getattr(config, "summary_type", None) == "last" else "right",
            vocabulary=getattr(config, "vocab_size", None),
            packing=self._packing,
            packed=self._packing is not None,
        )


class Prediction(Classification):
    """Returns each example's logits, and computes no loss."""

    def prepare(
        self, model: nn.Module, settings: Settings, device: torch.device, *, has_collator: bool
    ) -> StackingCollator:
        stacking = super().prepare(model, settings, device, has_collator=has_collator)
        # The labels are placeholders.
        self._own_loss = OwnLoss()
        return replace(stacking, problem=None)

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        logits = self.logits(model, batch)
        return LossOutput(logits.new_zeros(()), len(logits), logits)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return logits_of(self._forward(model, batch)).float()


@contextmanager
def _single_example_batch_norm(model: nn.Module) -> Iterator[None]:
    """Make BatchNorm use its running statistics when it gets one value per channel, where PyTorch would raise.

    An epoch's last step, or an uneven local batch, can leave a micro-batch of one example.
    """

    def before(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        layer.training = layer.training and arguments[0].numel() > arguments[0].shape[1]

    def after(layer: nn.Module, *_: Any) -> None:
        layer.training = True

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _BATCH_NORMS) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        yield


def _check_is_classifier(inner: Any) -> None:
    name = type(inner).__name__
    if inner.can_generate():
        raise UsageError(
            f"{name} is a language model, not a classifier. Load it with AutoModelForSequenceClassification, which "
            "engines.Pretrained takes as auto_class."
        )
    if hasattr(inner, "score") and inner.config.get_text_config().pad_token_id is None:
        raise UsageError(
            f"{name} finds a text's end by the padding token, but its config has none. Set config.pad_token_id, to "
            "the tokenizer's eos_token_id if it has no other."
        )


def _token_columns(inputs: Any, keywords: frozenset[str] | None) -> list[str]:
    """Return the inputs' keys if all hold per-token values and the model takes an attention mask, or else nothing."""
    is_text = isinstance(inputs, dict) and "input_ids" in inputs and inputs.keys() <= _TOKEN_COLUMNS
    return list(inputs) if is_text and (keywords is None or "attention_mask" in keywords) else []


def _class_names(model: nn.Module, inner: Any, dataset: Any) -> list[str]:
    """Return the class names from a transformers config, or by the conventions of torchvision's datasets and timm."""
    stated = inner.config.num_labels if inner is not None else getattr(model, "num_classes", None)
    # A caller who replaces the head leaves these counts as they were.
    output_sizes = {
        getattr(module, "out_features", getattr(module, "out_channels", None)) for module in model.modules()
    }
    names = [str(name) for name in getattr(dataset, "classes", None) or ()]
    if not isinstance(stated, int) or stated not in output_sizes:
        return names
    if inner is not None:
        return [str(name) for _, name in sorted(inner.config.id2label.items())]
    return names if len(names) == stated else list(map(str, range(stated)))


def _logit_rows(outputs: Any, examples: int) -> Tensor | None:
    """Return the logits in fp32 with a row for each example, or None if the outputs are of another kind."""
    logits = None if isinstance(outputs, Mapping) and "logits" not in outputs else logits_of(outputs)
    if not isinstance(logits, Tensor) or logits.ndim > 2 or not logits.numel():
        return None
    # `squeeze()` leaves a single example's outputs with no batch dimension.
    return logits.float().reshape(examples, -1) if examples == 1 or logits.shape[:1] == (examples,) else None


def _logits_by_example(outputs: Any, examples: int) -> Tensor:
    """Return the logits in the model's shape, restoring the batch dimension that `squeeze()` takes from one example."""
    logits = None if isinstance(outputs, Mapping) and "logits" not in outputs else logits_of(outputs)
    if not isinstance(logits, Tensor):
        raise UsageError("compute_metrics needs the model's logits: alone, first in a tuple, or as `logits`.")
    return logits if logits.shape[:1] == (examples,) else logits[None]
