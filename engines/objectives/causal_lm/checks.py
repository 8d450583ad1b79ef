"""Checks of a causal LM: that it is causal, and that the fast paths match its own forward pass.

Each `check_` function returns the reason why its path cannot be used, or None. A model that is not causal is refused:
its loss would fall, and its perplexity would mean nothing.
"""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engines.data import IGNORE_INDEX
from engines.data.batch import Batch
from engines.errors import UsageError
from engines.kernels.cross_entropy import LogitTransform, fused_loss
from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs, seeded
from engines.models.strided_weights import CheapMatmuls, random_weight
from engines.objectives.causal_lm.collator import TokenCollator
from engines.objectives.fast_paths import FastPathChecker, agrees, check_isolation, outputs_of

logger = logging.getLogger(__name__)

TOKEN_TYPES = "mm_token_type_ids"

_IDS = (3, 4, 5, 6)
_LEAK = 1e-4
_ROUNDINGS = 4
_LENGTHS = (5, LONGEST_DOCUMENT, 3)
_LOSS_LENGTH = 4


def refuse_non_causal_class(inner: Any) -> None:
    """Refuse a transformers class that is no causal LM. A caller's subclass may predict tokens without generating."""
    name = type(inner).__name__
    if inner.config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder, not a causal language model.")
    if type(inner).__module__.startswith("transformers.models.") and not inner.can_generate():
        raise UsageError(
            f"{name} is not a causal language model. Load one with AutoModelForCausalLM; or, for a classifier, call "
            "train or train_dist, with a loss_fn if each token has a label."
        )


def refuse_non_causal_outputs(
    name: str, model: Callable[[], nn.Module], logits: Callable[[nn.Module, torch.Tensor], Any]
) -> None:
    """Refuse a model whose earlier logits change with a text's last token. `model` returns one that has weights."""
    try:
        first, second = _two_forward_passes(model(), logits)
        change = (first.float() - second)[0].abs()
        before, last = float(change[:-1].max()), float(change[-1].max())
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


def _two_forward_passes(model: nn.Module, logits: Callable[[nn.Module, torch.Tensor], Any]) -> list[torch.Tensor]:
    modes = {module: module.training for module in model.modules()}
    texts = torch.tensor([_IDS, (*_IDS[:-1], _IDS[0])], device=next(model.parameters()).device)
    try:
        with torch.no_grad():
            model.eval()
            return [logits(model, ids[None]) for ids in texts]
    finally:
        for module, mode in modes.items():
            module.training = mode


def needs_shifted_labels(model: nn.Module, loss_of: Callable[[nn.Module, Tensor, Tensor], Tensor | None]) -> bool | str:
    """Return whether a plain module's loss compares each output with the label at its own position, or why unknown.

    Only such a loss depends on the first label. It is computed by a copy with fixed random weights, so every rank and
    every resume get the same answer, even if the module's own logits are uniform.
    """
    ids, losses = torch.tensor([_IDS]), []
    try:
        with torch.no_grad():
            with seeded():
                floats = (p for p in model.parameters() if p.is_floating_point())
                weights = {id(p): nn.Parameter(random_weight(p.shape), p.requires_grad) for p in floats}
            probe = copy.deepcopy(model, weights).cpu().float().train()
            for first in _IDS[:2]:
                with seeded(), CheapMatmuls():
                    losses.append(loss_of(probe, ids, torch.tensor([[first, *_IDS[1:-1], IGNORE_INDEX]])))
    except Exception as error:  # noqa: BLE001 - a module may need a GPU, or other inputs, in any way
        cause = str(error).partition("\n")[0].rstrip(".")
        return (
            f"a copy failed on the CPU, on {len(_IDS)} tokens with one label of -100 ({type(error).__name__}: {cause})"
        )
    one, other = losses
    if one is None or other is None:
        return False
    if not one.isfinite():
        return f"a copy with random weights has a loss of {one.item()}"
    return not torch.equal(one, other)


def needs_token_types(model: Any, checker: FastPathChecker) -> bool:
    """Whether the model trains only with the marks by which a processor tells text from images, as Molmo 2 does."""

    def run_in_training_mode(probe: Any) -> None:
        (ids,) = documents(probe, (_LOSS_LENGTH,))
        try:
            with seeded():
                probe.train()(**plain_inputs(probe, ids))
        finally:
            probe.eval()

    takes_them = TOKEN_TYPES in inspect.signature(model.forward).parameters
    return takes_them and TOKEN_TYPES in (checker.run(run_in_training_mode) or "")


def check_packing(probe: Any) -> str | None:
    name, ids = type(probe).__name__, documents(probe, _LENGTHS)
    inputs = {**_collated(ids, packed=True).inputs, "use_cache": False}
    packed = []

    def middle_document() -> Tensor:
        packed.append(outputs_of(probe, inputs))
        return packed[0].split(_LENGTHS, dim=1)[1]

    if reason := check_isolation(probe, ids[1], ids[::2], middle_document):
        return reason
    if not agrees(packed[0][0], _alone(probe, ids)):
        return f"{name} gives a packed document other outputs than it gives that document alone"
    return None


def check_padding(probe: Any) -> str | None:
    # Sparse attention may mind the padding only in a document that is past its budget of keys.
    ids = documents(probe, (5, LONGEST_DOCUMENT, LONGEST_DOCUMENT - 3))
    inputs = _collated(ids, packed=False).inputs
    padded = outputs_of(probe, {**inputs, "use_cache": False})
    if agrees(padded[inputs["attention_mask"].bool()], _alone(probe, ids)):
        return None
    return f"{type(probe).__name__} gives a padded example other outputs than it gives that example alone"


def check_own_loss(probe: Any) -> str | None:
    """Check that the model's own loss predicts each label from the tokens before it. BART's decoder's does not."""
    (ids,) = documents(probe, (_LOSS_LENGTH,))
    losses = []
    for first in ids[:2]:
        with seeded():
            outputs = probe(**plain_inputs(probe, ids), labels=torch.cat([first[None], ids[1:]])[None])
        if outputs.get("loss") is None:
            return f"{type(probe).__name__} returns no loss"
        if _is_close(outputs.loss, _next_token_loss(outputs.logits, ids)):
            return None
        losses.append(outputs.loss)
    # It may have other terms, but nothing predicts the first label.
    return None if torch.equal(*losses) else f"{type(probe).__name__} does not shift its labels"


def find_logit_transform(model: Any, checker: FastPathChecker, *, uses_own_loss: bool) -> LogitTransform | str:
    """Return the transform under which the fused loss equals the probe model's loss, or the reason why none does."""
    # An adapter may have replaced the real model's output layer.
    if (head := model.get_output_embeddings()) is None:
        return f"{type(model).__name__} does not say which layer is its output layer"
    if type(head) is not nn.Linear:
        return f"the output layer is a {type(head).__name__}, not a plain Linear"
    name, probe = type(model).__name__, checker.probe
    (ids,) = documents(probe, (_LOSS_LENGTH,))
    batch, head = _collated([ids], packed=False), probe.get_output_embeddings()
    raw = []
    inputs = {**batch.inputs, "use_cache": False}
    # A new model's logits are too small to show a cap.
    with head.register_forward_pre_hook(lambda _, arguments: (arguments[0] * 50,)):
        with seeded(), head.register_forward_hook(lambda _, __, logits: raw.append(logits.clone())):
            own = probe(**inputs, labels=batch.labels) if uses_own_loss else probe(**inputs)
        if getattr(own, "aux_loss", None) is not None:
            return f"{name} adds a router loss"
        # Some numbers in the probe model's config differ from the model's.
        transforms = zip(
            *(LogitTransform.candidates(each.config.get_text_config()) for each in (probe, model)), strict=True
        )
        fitting = [pair for pair in transforms if len(raw) == 1 and agrees(pair[0].apply(raw[0]), own.logits)]
        if not fitting:
            return f"{name} changes the logits after its output layer, in a way that the fused loss does not know"
        probe_transform, transform = fitting[0]
        with seeded():
            fused = fused_loss(probe, inputs, batch, probe_transform) / batch.targets
    if _is_close(fused, own.loss if uses_own_loss else _next_token_loss(own.logits, ids)):
        return transform
    return f"{name} has a loss that is not the cross-entropy of its output layer"


def _next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return functional.cross_entropy(logits[0, :-1], ids[1:])


def _is_close(ours: Tensor, own: Tensor) -> bool:
    return math.isclose(ours.item(), own.item(), rel_tol=1e-5)


def _collated(ids: Sequence[Tensor], *, packed: bool) -> Batch:
    return TokenCollator(packed).collate([{"input_ids": document} for document in ids], range(len(ids)))


def _alone(probe: Any, ids: Sequence[Tensor]) -> Tensor:
    return torch.cat([outputs_of(probe, plain_inputs(probe, document))[0] for document in ids])
