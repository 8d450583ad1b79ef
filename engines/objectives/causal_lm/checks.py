"""Trials of the fast paths against a model's own forward pass. Each gives its objection, or None."""

from typing import Any

import torch
from torch import Tensor, nn

from engines.models import transformers_adapter
from engines.objectives import attention
from engines.objectives.causal_lm.collation import TokenCollation
from engines.objectives.causal_lm.fused_loss import LogitShape, fused_loss

_LENGTHS = (7, 3, 10)


def packing_objection(twin: Any) -> str | None:
    documents = _documents(twin)
    alone = torch.cat([twin(input_ids=ids[None], use_cache=False).logits for ids in documents], dim=1)
    batch = TokenCollation(packed=True).collate([{"input_ids": ids} for ids in documents], range(len(documents)))
    with transformers_adapter.using_attention(twin, attention.NAME):
        packed = twin(**batch.inputs, use_cache=False).logits
    if (packed - alone).abs().max() <= 1e-4 * alone.abs().max():
        return None
    return f"{type(twin).__name__} gives a packed document other outputs than it gives that document alone"


def fused_loss_objection(twin: Any, head: nn.Module | None) -> str | None:
    """`head` is the real model's output layer, which an adapter may have replaced."""
    if type(head) is not nn.Linear:
        return f"the output layer is a {type(head).__name__}, not a plain Linear"
    ids = _documents(twin)[-1]
    batch = TokenCollation().collate([{"input_ids": ids}], [0])
    # A new model's logits are too small to show a cap.
    with twin.get_output_embeddings().register_forward_pre_hook(lambda _, arguments: (arguments[0] * 50,)):
        own = twin(**batch.inputs, labels=batch.labels, use_cache=False)
        shape = LogitShape.of(twin.config.get_text_config())
        fused = fused_loss(twin, {**batch.inputs, "use_cache": False}, batch, shape) / batch.targets
    if getattr(own, "aux_loss", None) is not None:
        return f"{type(twin).__name__} adds a router loss"
    if not torch.isclose(fused, own.loss, rtol=1e-5, atol=0):
        return f"{type(twin).__name__} has a loss that is not the cross-entropy of its output layer"
    return None


def _documents(twin: Any) -> tuple[Tensor, ...]:
    vocabulary = twin.get_input_embeddings().num_embeddings
    return torch.randint(vocabulary, (sum(_LENGTHS),), generator=torch.Generator().manual_seed(0)).split(_LENGTHS)
