"""Attention over documents that lie end to end in one row: each sees only itself, and no quadratic mask is made."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

logger = logging.getLogger(__name__)

NAME = "packed_documents"
_QUERY_BLOCK = 512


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
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, width) in, (1, tokens, heads, width) out."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    is_plain = not dropout and softcap is None and query.shape[-1] == value.shape[-1]
    if query.is_cuda and is_plain and _kernel_is_sound(query.device, query.dtype, query.shape[-1]):
        return _in_one_kernel(query, key, value, cu_seq_lens_q, max(documents.lengths), scale, sliding_window), None
    return _one_by_one(query, key, value, documents.lengths, scale, sliding_window, softcap, dropout), None


AttentionInterface.register(NAME, attend)


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    if query.is_cuda:
        # On a GPU, grouped heads would rule out the memory-efficient kernel.
        key, value = _repeated(key, query), _repeated(value, query)
    outputs = []
    for q, k, v in zip(*(tensor.split(list(lengths), dim=2) for tensor in (query, key, value)), strict=True):
        if cap is None and (window is None or window >= q.shape[2]):
            outputs.append(_sdpa(q, k, v, None, scale, dropout))
        else:
            outputs.extend(_in_blocks(q, k, v, scale, window, cap, dropout))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None, dropout: float
) -> list[Tensor]:
    """A window or a cap needs a mask. A block of queries at a time, it covers only the keys within their reach."""
    length = query.shape[2]
    reach = length if window is None else window
    places = torch.arange(length, device=query.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        rows, columns = slice(start, start + _QUERY_BLOCK), slice(max(0, start - reach + 1), start + _QUERY_BLOCK)
        distance = places[rows, None] - places[None, columns]
        visible = (distance >= 0) & (distance < reach)
        q, k, v = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        if cap is None:
            outputs.append(_sdpa(q, k, v, visible, scale, dropout))
            continue
        scores = torch.tanh(q @ _repeated(k, q).mT * (scale / cap)) * cap
        weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1, dtype=torch.float32).to(q.dtype)
        outputs.append(nn.functional.dropout(weights, dropout) @ _repeated(v, q))
    return outputs


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    is_grouped = key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )


def _repeated(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def _in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (_repeated(tensor, query)[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    reach = (-1 if window is None else window - 1, 0)
    output = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=reach)
    assert isinstance(output, Tensor)
    return output[None]


@functools.cache
def _kernel_is_sound(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Try torch's variable-length kernel once on this device: not every GPU and head width has it."""
    if dtype == torch.float32:
        return False
    lengths = [5, 11]
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, sum(lengths), width, device=device, dtype=dtype, generator=generator)
    offsets = Documents.model_inputs(lengths)["cu_seq_lens_q"].to(device)
    try:
        for window in (None, 4):
            fused = _in_one_kernel(q, k, v, offsets, max(lengths), 0.1, window)
            torch.testing.assert_close(fused, _one_by_one(q, k, v, lengths, 0.1, window), atol=0.03, rtol=0.03)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        logger.warning("Attention runs once for each document: the variable-length kernel failed here (%s).", cause)
        return False
    return True
