"""Refuses a model that is no causal language model. Its loss would fall, and its perplexity would mean nothing."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from engines.errors import UsageError

logger = logging.getLogger(__name__)

_IDS = (3, 4, 5, 6)
_LEAK = 1e-4
_ROUNDINGS = 4


def check_class(inner: Any) -> None:
    """For a model of transformers'. A caller's own subclass may predict tokens without being able to generate."""
    name = type(inner).__name__
    if inner.config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder, not a causal language model.")
    if type(inner).__module__.startswith("transformers.models.") and not inner.can_generate():
        raise UsageError(
            f"{name} is not a causal language model. Load one with AutoModelForCausalLM; or, for a classifier, call "
            "train or train_dist, with a loss_fn if each token has a label."
        )


def check_outputs(name: str, model: Callable[[], nn.Module], logits: Callable[[nn.Module, torch.Tensor], Any]) -> None:
    """Changes a text's last token, and looks at the logits before it. `model` gives one that has weights."""
    try:
        first, second = _two_passes(model(), logits)
        before, last = (float((first.float() - second)[0, part].abs().max()) for part in (slice(-1), -1))
        # In a mixture of experts, a later token changes the shapes of the multiplications, and so their rounding.
        rounding = _ROUNDINGS * torch.finfo(first.dtype).eps * float(first.abs().max())
    except Exception as error:  # noqa: BLE001 - a model that needs other inputs than these shows nothing either way
        logger.debug("%s could not be checked for causality: %r", name, error)
        return
    if last and before > max(_LEAK * last, rounding):
        raise UsageError(
            f"{name} is not causal: its output at a token depends on later tokens, so it would see what it is to "
            "predict. Give it a causal mask (for BERT and its kin, is_decoder=True in the config)."
        )


def _two_passes(model: nn.Module, logits: Callable[[nn.Module, torch.Tensor], Any]) -> list[torch.Tensor]:
    modes = {module: module.training for module in model.modules()}
    texts = torch.tensor([_IDS, (*_IDS[:-1], _IDS[0])], device=next(model.parameters()).device)
    try:
        with torch.no_grad():
            model.eval()
            return [logits(model, ids[None]) for ids in texts]
    finally:
        for module, mode in modes.items():
            module.training = mode
