"""What all objectives share that run an encoder, or a decoder with a task's head, on documents packed into one row."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from engines.kernels.attention.packed import PACKED_ATTENTION, Documents
from engines.kernels.probe import documents
from engines.models import transformers_adapter

Columns = Mapping[str, Sequence[Tensor]]
"""Each document's `input_ids` and other per-token values."""

PROBE_LENGTHS = (21, 7, 7, 2)
_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "engines.")


def packed_inputs(columns: Columns, pad_id: int, *, positions_follow_pad: bool) -> dict[str, Any]:
    """With `positions_follow_pad`, positions count from one past the padding token's id, as in RoBERTa."""
    texts = columns["input_ids"]
    row = Documents.model_inputs([len(ids) for ids in texts])
    row |= {key: torch.cat(list(column))[None] for key, column in columns.items() if key != "attention_mask"}
    if positions_follow_pad and "position_ids" not in columns:
        counts = [(ids != pad_id).cumsum(0) * (ids != pad_id) for ids in texts]
        row["position_ids"] = torch.cat(counts)[None] + pad_id
    return row


def attention_by_document(model: Any) -> AbstractContextManager[None]:
    # transformers' FlashAttention keeps documents apart by itself.
    if "flash" in transformers_adapter.attention_of(model):
        return nullcontext()
    return transformers_adapter.using_attention(model, PACKED_ATTENTION)


def why_unpackable(model: Any) -> str | None:
    """Return a reason against packing that needs no probe model, if there is one."""
    name = type(model).__name__
    if not model.is_backend_compatible():
        return f"{name} has attention of its own, which cannot keep documents apart"
    if model.config.is_encoder_decoder:
        return f"{name} has a decoder that attends to the whole row"
    return None


def why_unlike(model: Any, probe: Any) -> str | None:
    """Return why a check on the probe model says nothing about this model, if it does not."""
    for kind in {type(module) for module in model.modules()} - {type(module) for module in probe.modules()}:
        if not kind.__module__.startswith(_KNOWN_PACKAGES):
            return f"the model holds a {kind.__name__}, which its config does not describe"
    return None


def probe_texts(probe: Any, columns: Sequence[str]) -> dict[str, Sequence[Tensor]]:
    """Return documents of `PROBE_LENGTHS`, with these columns beside their ids and their mask."""
    ids = torch.cat(documents(probe, PROBE_LENGTHS))
    # A text may hold the padding token itself: often it is the one that ends a text.
    ids[[3, PROBE_LENGTHS[0] - 1]] = pad_id_of(probe)
    known = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return {key: known.get(key, torch.zeros_like(ids)).split(PROBE_LENGTHS) for key in {*known, *columns}}


def positions_follow_pad(model: Any) -> bool:
    return hasattr(getattr(model.base_model, "embeddings", None), "padding_idx")


def pad_id_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "pad_token_id", None) or 0
