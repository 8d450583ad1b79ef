"""Attention over documents that lie end to end in one row: each sees only itself, and no quadratic mask is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engines.layers.attention import cpu_flash_adapter, sdpa, varlen
from engines.layers.attention.sdpa import Rule

NAME = "packed_documents"
_MOST_PADDING = 4


@dataclass(frozen=True)
class Documents:
    """The lengths of a row's documents, kept on the host."""

    lengths: tuple[int, ...]

    @staticmethod
    def model_inputs(lengths: Sequence[int]) -> dict[str, Any]:
        """What a model needs besides the ids. The offsets have the names that transformers' FlashAttention reads."""
        offsets = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
        return {
            "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            "documents": Documents(tuple(lengths)),
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": max(lengths),
            "max_length_k": max(lengths),
        }


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    documents: Documents,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, width) in, (1, tokens, heads, width) out."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    rule = Rule(scale, is_causal, sliding_window, softcap, dropout)
    query, key, value = _by_token(query, key, value)
    output = _in_one_operator(query, key, value, cu_seq_lens_q, max_length_q, rule)
    if output is None:
        output = _by_lengths(query, key, value, cu_seq_lens_q, documents, rule)
    return output[None], None


AttentionInterface.register(NAME, attend)


def one_by_one(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], rule: Rule) -> Tensor:
    """`sdpa.by_document`, with the shapes of `attend`."""
    return sdpa.by_document(*_by_token(query, key, value), lengths, rule)[None]


def side_by_side(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, rule: Rule) -> Tensor:
    """`sdpa.padded`, with the shapes of `attend`."""
    return sdpa.padded(*_by_token(query, key, value), offsets, longest, rule)[None]


def _by_token(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The backward pass of `tensor[0]` would fill a new tensor and copy into it.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return query, key, value


def _in_one_operator(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, rule: Rule
) -> Tensor | None:
    """None if no operator serves. These take the lengths as a tensor, so one compiled graph suits every row."""
    head_size, is_grouped = query.shape[2], key.shape[1] != query.shape[1]
    if rule.cap is not None or rule.dropout or value.shape[2] != head_size:
        return None
    if any(tensor.stride(2) != 1 for tensor in (query, key, value)):
        return None
    if query.is_cuda:
        if is_grouped and varlen.works(query.device, query.dtype, head_size, True):
            return varlen.attend(query, key, value, offsets, longest, rule)
        if varlen.works(query.device, query.dtype, head_size, False):
            return varlen.attend(query, sdpa.repeated(key, query), sdpa.repeated(value, query), offsets, longest, rule)
        return None
    # A caller who needs second derivatives switches flash attention off, with `sdpa_kernel`.
    if torch.backends.cuda.flash_sdp_enabled() and (rule.window is None or rule.window >= longest):
        return cpu_flash_adapter.attend(query, key, value, offsets, rule)
    return None


@torch.compiler.disable
def _by_lengths(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, documents: Documents, rule: Rule) -> Tensor:
    """The calls depend on the lengths, so a compiled graph would serve a single row."""
    lengths, longest = documents.lengths, max(documents.lengths)
    is_compact = longest <= sdpa.QUERY_BLOCK and len(lengths) * longest <= _MOST_PADDING * sum(lengths)
    # Encoders get here for their dropout, and a call for each short text would leave a GPU idle.
    if query.is_cuda and rule.cap is None and is_compact:
        return sdpa.padded(query, key, value, offsets, longest, rule)
    return sdpa.by_document(query, key, value, lengths, rule)
