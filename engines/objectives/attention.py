"""Attention over documents that lie end to end in one row: each sees only itself, and no quadratic mask is made."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from engines.layers import kernels

logger = logging.getLogger(__name__)

NAME = "packed_documents"
_QUERY_BLOCK = 512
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


@dataclass(frozen=True)
class Rule:
    """What a query sees within its document, and how. A `window` counts the query's own place."""

    scale: float
    is_causal: bool = True
    window: int | None = None
    cap: float | None = None
    dropout: float = 0.0

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """From their places, whether each query sees each key."""
        distance = queries[:, None] - keys[None, :]
        distance = distance if self.is_causal else distance.abs()
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)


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
    rule, lengths = Rule(scale, is_causal, sliding_window, softcap, dropout), documents.lengths
    if query.is_cuda and softcap is None:
        is_plain = not dropout and query.shape[-1] == value.shape[-1]
        if is_plain and _kernel_is_sound(query.device, query.dtype, query.shape[-1]):
            return _in_one_kernel(query, key, value, cu_seq_lens_q, max(lengths), rule), None
        # That kernel has no dropout, which encoders use, and a call for each short text would leave a GPU idle.
        if max(lengths) <= _QUERY_BLOCK and len(lengths) * max(lengths) <= _MOST_PADDING * sum(lengths):
            return side_by_side(query, key, value, cu_seq_lens_q, max(lengths), rule), None
    return one_by_one(query, key, value, lengths, rule), None


AttentionInterface.register(NAME, attend)


def one_by_one(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], rule: Rule) -> Tensor:
    """A call for each document, or for each run of equally long ones."""
    if query.is_cuda:
        # On a GPU, grouped heads would rule out the memory-efficient kernel.
        key, value = _repeated(key, query), _repeated(value, query)
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    parts = (tensor[0].split([count * length for count, length in runs], dim=1) for tensor in (query, key, value))
    outputs = []
    for shape, *states in zip(runs, *parts, strict=True):
        q, k, v = (tensor.unflatten(1, shape).transpose(0, 1) for tensor in states)
        is_whole = rule.cap is None and (rule.window is None or rule.window >= q.shape[2])
        output = _sdpa(q, k, v, None, rule) if is_whole else _in_blocks(q, k, v, rule)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None]


def side_by_side(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, rule: Rule) -> Tensor:
    """One call, for which alone the documents are padded. No shape depends on a value on the device."""
    tokens, places = query.shape[2], torch.arange(longest, device=query.device)
    sources = offsets[:-1, None] + places
    is_real = sources < offsets[1:, None]
    sources = sources.clamp(max=tokens - 1)
    q, k, v = (_repeated(tensor, query)[0][:, sources].transpose(0, 1) for tensor in (query, key, value))
    # Padding may look at padding, since a query that sees nothing gives NaN in some kernels.
    visible = rule.visible(places, places) & (is_real[:, None, None, :] | ~is_real[:, None, :, None])
    output = _sdpa(q, k, v, visible, rule).transpose(1, 2).flatten(0, 1)
    return output[torch.nonzero_static(is_real.flatten(), size=tokens)[:, 0]][None]


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
    """A window or a cap needs a mask. A block of queries at a time, it covers only the keys within their reach."""
    length = query.shape[2]
    behind = (rule.window or length) - 1
    ahead = 0 if rule.is_causal else behind
    places = torch.arange(length, device=query.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        rows, columns = slice(start, start + _QUERY_BLOCK), slice(max(0, start - behind), start + _QUERY_BLOCK + ahead)
        visible = rule.visible(places[rows], places[columns])
        outputs.append(_sdpa(query[:, :, rows], key[:, :, columns], value[:, :, columns], visible, rule))
    return torch.cat(outputs, dim=2)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: Rule) -> Tensor:
    is_causal, is_grouped = rule.is_causal and mask is None, key.shape[1] != query.shape[1]
    # No kernel of torch's has a cap, and its kernel for a CPU has no dropout.
    if rule.cap is not None or (rule.dropout and query.is_cpu):
        places = torch.arange(query.shape[2], device=query.device)
        return _spelled_out(query, key, value, rule.visible(places, places) if is_causal else mask, rule)
    return scaled_dot_product_attention(
        query, key, value, mask, rule.dropout, is_causal=is_causal, scale=rule.scale, enable_gqa=is_grouped
    )


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, rule: Rule) -> Tensor:
    scores = query @ _repeated(key, query).mT
    scores = scores * rule.scale if rule.cap is None else torch.tanh(scores * (rule.scale / rule.cap)) * rule.cap
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=-1, dtype=torch.float32).to(query.dtype)
    return kernels.dropout(weights, rule.dropout) @ _repeated(value, query)


def _repeated(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def _in_one_kernel(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, rule: Rule) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (_repeated(tensor, query)[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    behind = -1 if rule.window is None else rule.window - 1
    reach = (behind, 0 if rule.is_causal else behind)
    output = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=rule.scale, window_size=reach)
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
        for rule in (Rule(0.1, is_causal, window) for is_causal in (True, False) for window in (None, 4)):
            fused = _in_one_kernel(q, k, v, offsets, max(lengths), rule)
            torch.testing.assert_close(fused, one_by_one(q, k, v, lengths, rule), atol=0.03, rtol=0.03)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        logger.warning("Attention takes a slower path: the variable-length kernel failed here (%s).", cause)
        return False
    return True
