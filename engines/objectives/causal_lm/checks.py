"""Trials of the fast paths against a model's own forward pass. Each gives its objection, or None."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engines.objectives.base import Batch
from engines.objectives.causal_lm.collation import TokenCollation
from engines.objectives.causal_lm.fused_loss import LogitShape, fused_loss
from engines.objectives.trial import agrees, isolation_objection, outputs_of
from engines.objectives.twin import LONGEST_DOCUMENT, documents, plain_inputs, seeded

_LENGTHS = (5, LONGEST_DOCUMENT, 3)
_LOSS_LENGTH = 4


def packing_objection(twin: Any) -> str | None:
    name, ids = type(twin).__name__, documents(twin, _LENGTHS)
    inputs = {**_collated(ids, packed=True).inputs, "use_cache": False}
    packed = []

    def middle_document() -> Tensor:
        packed.append(outputs_of(twin, inputs))
        return packed[0].split(_LENGTHS, dim=1)[1]

    if reason := isolation_objection(twin, ids[1], ids[::2], middle_document):
        return reason
    if not agrees(packed[0][0], _alone(twin, ids)):
        return f"{name} gives a packed document other outputs than it gives that document alone"
    return None


def padding_objection(twin: Any) -> str | None:
    ids = documents(twin, _LENGTHS[:2])
    inputs = _collated(ids, packed=False).inputs
    padded = outputs_of(twin, {**inputs, "use_cache": False})
    if agrees(padded[inputs["attention_mask"].bool()], _alone(twin, ids)):
        return None
    return f"{type(twin).__name__} gives a padded example other outputs than it gives that example alone"


def fused_loss_objection(twin: Any, head: nn.Module | None) -> str | None:
    """`head` is the real model's output layer, which an adapter may have replaced."""
    if type(head) is not nn.Linear:
        return f"the output layer is a {type(head).__name__}, not a plain Linear"
    name, batch = type(twin).__name__, _collated(documents(twin, (_LOSS_LENGTH,)), packed=False)
    inputs, shape = {**batch.inputs, "use_cache": False}, LogitShape.of(twin.config.get_text_config())
    twins_head, raw = twin.get_output_embeddings(), []
    # A new model's logits are too small to show a cap.
    with twins_head.register_forward_pre_hook(lambda _, arguments: (arguments[0] * 50,)):
        with seeded(), twins_head.register_forward_hook(lambda _, __, logits: raw.append(logits.clone())):
            own = twin(**inputs, labels=batch.labels)
        if getattr(own, "aux_loss", None) is not None:
            return f"{name} adds a router loss"
        if len(raw) != 1 or not agrees(shape.apply(raw[0]), own.logits):
            return f"{name} changes the logits after its output layer, in a way that the fused loss does not know"
        with seeded():
            fused = fused_loss(twin, inputs, batch, shape) / batch.targets
    if own.get("loss") is not None and _is_close(fused, own.loss):
        return None
    # The loss of a model that does not shift its labels is never used.
    if not shifts_labels(twin) and _is_close(fused, functional.cross_entropy(own.logits[0, :-1], batch.labels[0, 1:])):
        return None
    return f"{name} has a loss that is not the cross-entropy of its output layer"


def shifts_labels(twin: Any) -> bool:
    """Whether the model's own loss predicts each label from the tokens before it. BART's decoder, for one, does not."""
    (ids,) = documents(twin, (_LOSS_LENGTH,))
    losses = []
    for first in ids[:2]:
        labels = torch.cat([first[None], ids[1:]])[None]
        with seeded():
            losses.append(twin(**plain_inputs(twin, ids), labels=labels).get("loss"))
    return losses[0] is not None and torch.equal(*losses)


def _is_close(ours: Tensor, own: Tensor) -> bool:
    return math.isclose(ours.item(), own.item(), rel_tol=1e-5)


def _collated(ids: Sequence[Tensor], *, packed: bool) -> Batch:
    return TokenCollation(packed).collate([{"input_ids": document} for document in ids], range(len(ids)))


def _alone(twin: Any, ids: Sequence[Tensor]) -> Tensor:
    return torch.cat([outputs_of(twin, plain_inputs(twin, document))[0] for document in ids])
