"""Custom losses: a `loss_fn`, one of torch's criteria, or the loss that the model itself returns."""

import copy
import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from engines.data.batch import Batch
from engines.errors import UsageError
from engines.objectives.base import LossOutput, logits_of

logger = logging.getLogger(__name__)

LossFn = Callable[..., Tensor | tuple[Tensor, Tensor | float]]
"""`loss_fn(outputs, labels, model)` or `loss_fn(logits, labels)` gives a mean over the targets, or (sum, count)."""

_CLASS_CRITERIA = (nn.CrossEntropyLoss, nn.NLLLoss)
_VALUE_CRITERIA = (nn.BCEWithLogitsLoss, nn.BCELoss, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_AS_MODULE: dict[Any, Any] = {functional.cross_entropy: nn.CrossEntropyLoss, functional.nll_loss: nn.NLLLoss}
_CRITERION_OPTION = re.compile("weight|mask|smooth|reduc|ignore|alpha|beta|gamma|eps|margin|temperature")
_LABEL_KEYWORDS = ("labels", "label")
_OTHER_LABEL_NAMES = ("targets", "target", "y")


class CustomLoss:
    """Wraps a `loss_fn`. A criterion, which takes logits and labels, gets a row per predicted token of a causal LM."""

    def __init__(self, loss_fn: LossFn, *, is_causal_lm: bool = False) -> None:
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise UsageError(f"loss_fn must be a function or an instance such as nn.MSELoss(), not {loss_fn!r}.")
        self.is_criterion = _is_criterion(loss_fn)
        self._loss_fn = _prepared(loss_fn) if self.is_criterion else loss_fn
        self._is_causal_lm = is_causal_lm

    def compute_loss(self, outputs: Any, batch: Batch, model: nn.Module) -> LossOutput:
        if self.is_criterion:
            result = self._criterion(logits_of(outputs), batch)
        else:
            result = self._loss_fn(outputs, batch.labels, model)
        loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError(
                f"loss_fn returned {_described(loss)}. It must return a mean as a scalar tensor, or (sum, count)."
            )
        if count is not None:
            return LossOutput(loss.float().reshape(()), count.detach() if isinstance(count, Tensor) else count)
        if not batch.targets:
            # A mean over no targets is NaN, and must count for nothing.
            return LossOutput(logits_of(outputs).float().sum() * 0, batch.targets)
        return LossOutput(loss.float().reshape(()) * batch.targets, batch.targets)

    def _criterion(self, logits: Tensor, batch: Batch) -> Any:
        criterion, labels = self._loss_fn, batch.labels
        if self._is_causal_lm:
            logits, labels = (
                logits.flatten(0, -2).index_select(0, batch.extras["positions"]),
                batch.extras["next_tokens"],
            )
        logits = logits.float()
        if isinstance(criterion, nn.Module):
            criterion.to(logits.device)
        if type(criterion) in _CLASS_CRITERIA:
            return criterion(logits, labels), _denominator(criterion, labels)
        # Labels of shape (n,) would be broadcast against logits of shape (n, 1).
        if labels.numel() == logits.numel():
            labels = labels.reshape(logits.shape)
        return criterion(logits, labels.float() if isinstance(criterion, _VALUE_CRITERIA) else labels)


class OwnLoss:
    """The loss that a caller's module may return, by transformers' conventions. Not for transformers' own classes.

    If the caller asks for another loss, the module is given the labels only if it cannot run without them.
    """

    def __init__(self, model: Any = None, *, is_replaced: bool = False) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        # Most decoders' classifiers inherit `forward` from transformers.modeling_layers.
        is_callers = model is not None and not type(model).forward.__module__.startswith("transformers.")
        parameters: Mapping[str, Any] = inspect.signature(model.forward).parameters if is_callers else {}
        self._is_used = is_callers and not is_replaced
        self._may_want_labels = any(
            parameter.kind is parameter.VAR_KEYWORD or name in _OTHER_LABEL_NAMES
            for name, parameter in parameters.items()
        )
        self._has_warned = False
        self._index_in_tuple: int | None = None
        self._keyword = next((name for name in _LABEL_KEYWORDS if name in parameters), None)
        if self._keyword and is_replaced and parameters[self._keyword].default is not inspect.Parameter.empty:
            self._keyword = None

    @property
    def takes_labels(self) -> bool:
        return self._keyword is not None

    def keywords(self, labels: Tensor) -> dict[str, Tensor]:
        return {self._keyword: labels} if self._keyword else {}

    def split(self, outputs: Any) -> tuple[Tensor | None, Any]:
        """Return the module's mean loss if it is used, and outputs in which `logits_of` finds the logits."""
        loss: Any
        items = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        if self.takes_labels and (index := self._loss_index(items)) is not None:
            loss = items.pop(index)
            outputs = items[0] if items else {}
        else:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
        if not self._is_used:
            return None, outputs
        if loss is None:
            self._warn_of_an_unused_loss(outputs)
            return None, outputs
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError(f"the model's `loss` is {_described(loss)}. It must be a mean, as a scalar tensor.")
        return loss.float().reshape(()), outputs

    def _loss_index(self, items: list[Any]) -> int | None:
        """Return the loss's place in `(loss, logits)` or `(logits, loss)`."""
        scalars = [index for index, item in enumerate(items[:2]) if _is_scalar(item)]
        if len(scalars) < 2:
            self._index_in_tuple = scalars[0] if scalars else None
        # `squeeze()` makes a scalar of one example's logit too, and only an earlier batch can tell the two apart.
        elif self._index_in_tuple is None and self._is_used:
            raise UsageError(
                'the model returns two scalars, and either may be its loss. Return {"loss": ..., "logits": ...}.'
            )
        return self._index_in_tuple

    def _warn_of_an_unused_loss(self, outputs: Any) -> None:
        """Labels are passed under no other name, nor in `**kwargs`, where they could mean something else."""
        if self._has_warned:
            return
        others = outputs[1:] if isinstance(outputs, tuple | list) else ()
        has_key = isinstance(outputs, Mapping) and "loss" in outputs
        has_empty_slot = hasattr(outputs, "loss") or any(item is None for item in others)
        if any(map(_is_scalar, others)):
            self._has_warned = True
            logger.warning(
                "The model returns a scalar beside its logits, which is no part of the loss. If it is the whole loss, "
                'return {"loss": ..., "logits": ...}; if it is a term to add, pass a loss_fn.'
            )
        elif not self.takes_labels and (has_key or (has_empty_slot and self._may_want_labels)):
            self._has_warned = True
            logger.warning(
                "The model's `loss` is None, so the task's usual loss is used. For the model to compute its own, give "
                "its forward a parameter called `labels`."
            )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _is_criterion(loss_fn: Any) -> bool:
    function = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
    if getattr(function, "__module__", None) == functional.__name__:
        return True
    try:
        signature = inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn)
        *_, third = signature.bind(None, None, None).arguments
    except TypeError:
        return True
    default = signature.parameters[third].default
    if default is inspect.Parameter.empty or "model" in third:
        return False
    # An optional model may have any name, but no other default than None.
    return default is not None or _CRITERION_OPTION.search(third) is not None


def _prepared(criterion: Any) -> Any:
    """Copy a criterion so that it can move to the device.

    One that can weight classes is made to sum, since the denominator of its mean depends on the batch.
    """
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    if inspect.isfunction(function) and function in _AS_MODULE:
        criterion = _AS_MODULE[function](**getattr(criterion, "keywords", {}))
    if not isinstance(criterion, nn.Module):
        return criterion
    if any(parameter.requires_grad for parameter in criterion.parameters()):
        raise UsageError(
            f"loss_fn, a {type(criterion).__name__}, has parameters, which would be neither trained nor saved. Make "
            "it a part of the model, and return `loss` from the model's forward."
        )
    criterion = copy.deepcopy(criterion)
    if (reduction := getattr(criterion, "reduction", "mean")) != "mean":
        logger.warning("loss_fn has reduction=%r, but a step's loss is always a mean over its targets.", reduction)
    if hasattr(criterion, "reduction"):
        criterion.reduction = "sum" if type(criterion) in _CLASS_CRITERIA else "mean"
    return criterion


def _denominator(criterion: Any, labels: Tensor) -> Tensor | float:
    """Return what torch divides a cross-entropy's sum by."""
    if labels.is_floating_point():
        return labels.numel() / labels.shape[1]
    counts = labels != criterion.ignore_index
    return counts.sum() if criterion.weight is None else (criterion.weight[labels * counts] * counts).sum()


def _described(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
