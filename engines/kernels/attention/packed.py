"""Attention over documents packed into one row. Each attends only to itself, and no quadratic mask is built.

A document may be a prompt with two answers, which share it. The kernels then see two *segments*: the prompt with the
first answer, which is like any document, and the second answer, which also sees the start of the segment before it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engines.kernels.attention import cpu_dropout, cpu_flash_adapter, opaque, sdpa, varlen
from engines.kernels.attention.sdpa import AttentionSpec, listed
from engines.models import transformers_adapter

PACKED_ATTENTION = "packed_documents"

_STRICT_ATTENTION = "packed_documents_strict"
# Models forward these to their attention, like any other keyword. No kind of attention needs them.
_UNUSED_KEYWORDS = {"max_length_k", "position_ids", "cache_position", "pooled_places", "logits_to_keep"}

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Attends over a complete row. It takes queries, keys and values as (tokens, heads, head size), and any sinks."""
Exchange = Callable[[Kernel, Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Applies a kernel to a row of which it is given only one rank's slice, and returns that slice of the output."""


class UnsupportedAttentionError(Exception):
    """A model calls its attention in a way that `attend` does not support. The message follows the model's name."""


@dataclass(frozen=True)
class Documents:
    """The lengths of a row's documents, kept on the host."""

    lengths: tuple[int, ...]
    offsets: Tensor = field(compare=False)
    """Where each segment starts, and the last ends. Compiled code would treat a tuple as a constant."""
    prompts: Tensor | None = field(default=None, compare=False)
    """For each segment, the length of the prompt that it shares with the one before, or 0. None if all are 0."""
    exchange: Exchange | None = field(default=None, compare=False)
    """Set if the model is given only a slice of the row. All else here describes the complete row."""

    @property
    def segments(self) -> Sequence[int]:
        return self.lengths if self.prompts is None else self.offsets.diff().tolist()

    @staticmethod
    def model_inputs(lengths: Sequence[int], shared: Sequence[tuple[int, int] | None] | None = None) -> dict[str, Any]:
        """Return the model's inputs besides the ids, with the offsets named as transformers' FlashAttention expects.

        `shared[i]` is None, or the lengths of document i's prompt and first answer; the rest is its second answer,
        whose positions go on from the prompt's end. Only `PACKED_ATTENTION` can attend over such a row.
        """
        segments, prompts = _segments(lengths, [None] * len(lengths) if shared is None else shared)
        ends = [prompt + length for prompt, length in zip(prompts, segments, strict=True)]
        offsets = torch.tensor(list(accumulate(segments, initial=0)), dtype=torch.int32)
        inputs = {
            "position_ids": torch.cat([torch.arange(*span) for span in zip(prompts, ends, strict=True)])[None],
            "documents": Documents(tuple(lengths), offsets.clone(), torch.tensor(prompts) if any(prompts) else None),
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": max(ends),
            "max_length_k": max(ends),
        }
        if any(prompts):
            inputs["key_indices"], inputs["cu_seq_lens_k"] = varlen.keys_with_prompts(segments, prompts)
        return inputs


def _segments(lengths: Sequence[int], shared: Sequence[tuple[int, int] | None]) -> tuple[list[int], list[int]]:
    """Return each segment's length, and that of the prompt which it shares with the segment before it."""
    segments, prompts = [], []
    for length, parts in zip(lengths, shared, strict=True):
        if parts is None:
            segments.append(length)
            prompts.append(0)
            continue
        prompt, first = parts
        second = length - prompt - first
        if min(prompt, first, second) < 1:
            raise ValueError(f"a shared prompt and its answers need a token each, not {prompt}, {first} and {second}.")
        segments += [prompt + first, second]
        prompts += [0, prompt]
    return segments, prompts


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
    cu_seq_lens_k: Tensor | None = None,
    key_indices: Tensor | None = None,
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
    shared_keys = None
    if documents.prompts is not None:
        if not is_causal:
            raise UnsupportedAttentionError("has attention that is not causal, so two answers cannot share a prompt")
        if key_indices is None or cu_seq_lens_k is None:
            raise UnsupportedAttentionError("does not tell its attention which keys belong to a shared prompt")
        shared_keys = key_indices, cu_seq_lens_k
    kernel = functools.partial(_by_best_kernel, documents, cu_seq_lens_q, max_length_q, spec, shared_keys)
    query, key, value = _by_token(query, key, value)
    if documents.exchange is None:
        output = kernel(query, key, value, s_aux)
    else:
        output = documents.exchange(kernel, query, key, value, s_aux)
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


def _by_best_kernel(
    documents: Documents,
    offsets: Tensor,
    longest: int,
    spec: AttentionSpec,
    shared_keys: tuple[Tensor, Tensor] | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    if sinks is not None:
        return _with_sinks(query, key, value, documents, spec, sinks)
    if not _suits_flash_kernels(query, key, value, spec):
        output = None
    elif query.is_cuda:
        output = _by_gpu_kernel(query, key, value, offsets, longest, spec, shared_keys)
    else:
        output = _by_cpu_kernel(query, key, value, documents, longest, spec)
    if output is not None:
        return output
    if torch.compiler.is_compiling():
        return opaque.attend(query, key, value, offsets, documents.offsets, spec, documents.prompts)
    if cpu_dropout.supports(query, key, value, spec):
        return cpu_dropout.attend(query, key, value, documents.segments, spec)
    return sdpa.attend(query, key, value, offsets, documents.segments, spec, listed(documents.prompts))


# Its calls depend on the lengths, so a traced graph would fit only one row.
@torch.compiler.disable
def _with_sinks(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, spec: AttentionSpec, sinks: Tensor
) -> Tensor:
    return sdpa.by_document(query, key, value, documents.segments, spec, sinks, listed(documents.prompts))


def _by_token(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The backward pass of `tensor[0]` would fill a new tensor and copy into it.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return query, key, value


def _suits_flash_kernels(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
    if spec.cap is not None or spec.dropout or value.shape[2] != query.shape[2]:
        return False
    return all(tensor.stride(2) == 1 for tensor in (query, key, value))


def _by_gpu_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    spec: AttentionSpec,
    shared_keys: tuple[Tensor, Tensor] | None,
) -> Tensor | None:
    """Attend with a GPU's flash kernel, or return None if that does not support the inputs."""
    head_size, is_grouped, is_shared = query.shape[2], key.shape[1] != query.shape[1], shared_keys is not None
    if is_grouped and varlen.works(query.device, query.dtype, head_size, True, is_shared):
        return varlen.attend(query, key, value, offsets, longest, spec, shared_keys)
    if varlen.works(query.device, query.dtype, head_size, False, is_shared):
        key, value = sdpa.repeated(key, query), sdpa.repeated(value, query)
        return varlen.attend(query, key, value, offsets, longest, spec, shared_keys)
    return None


def _by_cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, longest: int, spec: AttentionSpec
) -> Tensor | None:
    """Attend with a CPU's flash kernel, or return None if that does not support the inputs."""
    if torch.compiler.is_compiling():
        # Comparing a window with the lengths would need a second graph.
        is_supported = spec.window is None
    else:
        # A caller who needs second derivatives switches flash attention off, with `sdpa_kernel`.
        is_supported = torch.backends.cuda.flash_sdp_enabled() and (spec.window is None or spec.window >= longest)
    return (
        cpu_flash_adapter.attend(query, key, value, documents.offsets, spec, documents.prompts)
        if is_supported
        else None
    )
