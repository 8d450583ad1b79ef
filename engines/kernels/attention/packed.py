"""Attention over documents packed into one row. Each attends only to itself, and no quadratic mask is built."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engines.kernels.attention import cpu_flash_adapter, opaque, sdpa, varlen
from engines.kernels.attention.sdpa import AttentionSpec
from engines.models import transformers_adapter

PACKED_ATTENTION = "packed_documents"

_STRICT_ATTENTION = "packed_documents_strict"
# Models forward these to their attention, like any other keyword. No kind of attention needs them.
_UNUSED_KEYWORDS = {
    "cu_seq_lens_k",
    "max_length_k",
    "position_ids",
    "cache_position",
    "pooled_places",
    "logits_to_keep",
}


class UnsupportedAttentionError(Exception):
    """A model calls its attention in a way that `attend` does not support. The message follows the model's name."""


@dataclass(frozen=True)
class Documents:
    """The lengths of a row's documents, kept on the host."""

    lengths: tuple[int, ...]
    offsets: Tensor = field(compare=False)
    """For compiled code, which would treat a tuple as a constant."""

    @staticmethod
    def model_inputs(lengths: Sequence[int]) -> dict[str, Any]:
        """Return the model's inputs besides the ids, with the offsets named as transformers' FlashAttention expects."""
        offsets = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
        return {
            "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            "documents": Documents(tuple(lengths), offsets.clone()),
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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, head size) in, (1, tokens, heads, head size) out.

    The output is contiguous, as that of transformers' own functions is, since some models call `view` on it.
    """
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    spec = AttentionSpec(scale, is_causal, sliding_window, softcap, dropout)
    query, key, value = _by_token(query, key, value)
    if s_aux is not None:
        return _with_sinks(query, key, value, documents.lengths, spec, s_aux).contiguous()[None], None
    output = _by_flash_kernel(query, key, value, cu_seq_lens_q, max_length_q, spec)
    if output is None and torch.compiler.is_compiling():
        output = opaque.attend(query, key, value, cu_seq_lens_q, documents.offsets, spec)
    elif output is None:
        output = sdpa.attend(query, key, value, cu_seq_lens_q, documents.lengths, spec)
    return output.contiguous()[None], None


def strict_attention(model: Any) -> AbstractContextManager[None]:
    """Make the model use a version of `attend` that raises for any argument that it would ignore.

    A short input might not show the effect of ignoring one.
    """
    return transformers_adapter.using_attention(model, _STRICT_ATTENTION)


def _attend_strictly(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    if "documents" not in keywords:
        raise UnsupportedAttentionError("does not tell its attention where packed documents end")
    known = {*inspect.signature(attend).parameters, *_UNUSED_KEYWORDS}
    # A boolean, such as `use_cache`, has no input length at which it would begin to matter.
    ignored = [name for name, given in keywords.items() if name not in known and not isinstance(given, bool | None)]
    if attention_mask is not None:
        ignored.append("attention_mask")
    if keywords.get("s_aux") is not None and keywords.get("softcap") is not None:
        ignored.append("softcap")
    if ignored:
        raise UnsupportedAttentionError(f"gives its attention `{ignored[0]}`, which packed attention does not take")
    return attend(module, query, key, value, None, **keywords)


AttentionInterface.register(PACKED_ATTENTION, attend)
AttentionInterface.register(_STRICT_ATTENTION, _attend_strictly)
# Its calls depend on the lengths, so a traced graph would fit only one row.
_with_sinks = torch.compiler.disable(sdpa.by_document)


def _by_token(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The backward pass of `tensor[0]` would fill a new tensor and copy into it.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return query, key, value


def _by_flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, spec: AttentionSpec
) -> Tensor | None:
    """Attend with the device's flash kernel, or return None if that does not support the inputs."""
    head_size, is_grouped = query.shape[2], key.shape[1] != query.shape[1]
    if spec.cap is not None or spec.dropout or value.shape[2] != head_size:
        return None
    if any(tensor.stride(2) != 1 for tensor in (query, key, value)):
        return None
    if query.is_cuda:
        if is_grouped and varlen.works(query.device, query.dtype, head_size, True):
            return varlen.attend(query, key, value, offsets, longest, spec)
        if varlen.works(query.device, query.dtype, head_size, False):
            return varlen.attend(query, sdpa.repeated(key, query), sdpa.repeated(value, query), offsets, longest, spec)
        return None
    if torch.compiler.is_compiling():
        # Comparing a window with the lengths would need a second graph.
        is_supported = spec.window is None
    else:
        # A caller who needs second derivatives switches flash attention off, with `sdpa_kernel`.
        is_supported = torch.backends.cuda.flash_sdp_enabled() and (spec.window is None or spec.window >= longest)
    return cpu_flash_adapter.attend(query, key, value, offsets, spec) if is_supported else None
