"""Packed attention through `scaled_dot_product_attention`, which supports any device, dtype and `AttentionSpec`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from engines.kernels import ops

_QUERY_BLOCK = 512
_MAX_PADDING_RATIO = 4
# Kernels need a head size that is a multiple of 8.
_SINK_CHANNELS = 8


@dataclass(frozen=True)
class AttentionSpec:
    """Which keys of its document a query sees, and how they are scored. A `window` includes the query itself."""

    scale: float
    is_causal: bool = True
    window: int | None = None
    cap: float | None = None
    dropout: float = 0.0

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return whether each query sees each key, given their positions."""
        distance = queries[:, None] - keys[None, :]
        if not self.is_causal:
            distance = distance.abs()
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Disable cuDNN's attention, which torch prefers on an H100 or B200, and which builds a plan for each new shape."""
    # `sdpa_kernel` would also switch on the backends that a caller has switched off.
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    lengths: Sequence[int],
    spec: AttentionSpec,
    prompts: Sequence[int] | None = None,
) -> Tensor:
    if prompts is not None:
        return by_document(query, key, value, lengths, spec, prompts=prompts)
    longest = max(lengths)
    is_compact = longest <= _QUERY_BLOCK and len(lengths) * longest <= _MAX_PADDING_RATIO * sum(lengths)
    # Encoders get here for their dropout, and a call for each short text would leave a GPU idle.
    if query.is_cuda and spec.cap is None and is_compact:
        return padded(query, key, value, offsets, longest, spec)
    return by_document(query, key, value, lengths, spec)


def batches(lengths: Sequence[int], *tensors: Tensor) -> Iterator[list[Tensor]]:
    """For each run of equally long documents, yield a view of each tensor as (documents, heads, length, head size)."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    # Split by tokens, the gradients are joined in one copy, and in the order that the projections read them in.
    parts = [tensor.split([count * length for count, length in runs]) for tensor in tensors]
    for shape, *states in zip(runs, *parts, strict=True):
        yield [tensor.unflatten(0, shape).transpose(1, 2) for tensor in states]


def by_document(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    spec: AttentionSpec,
    sinks: Tensor | None = None,
    prompts: Sequence[int] | None = None,
) -> Tensor:
    """Attend with one call for each document, or for each run of equally long ones.

    `sinks` has a score for each head, which joins every query's softmax and has no value. It cannot be capped.
    With `prompts`, the lengths are those of segments, and each also sees that many first tokens of the one before.
    """
    dtype = query.dtype
    if query.is_cuda:
        # What gets here on a GPU needs the memory-efficient kernel, which grouped heads would rule out.
        key, value = repeated(key, query), repeated(value, query)
    else:
        query, key, value = map(at_least_fp32, (query, key, value))
    calls = batches(lengths, query, key, value) if prompts is None else _segments(lengths, prompts, query, key, value)
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for q, k, v in calls:
            # With more keys than queries, `is_causal` would align the first of each, and not the last.
            is_square = q.shape[2] == k.shape[2]
            is_unmasked = is_square and spec.cap is None and (spec.window is None or spec.window >= q.shape[2])
            if sinks is not None:
                output = _with_sinks(q, k, v, sinks, spec, is_unmasked=is_unmasked)
            elif is_unmasked:
                output = dense(q, k, v, None, spec)
            else:
                output = _in_blocks(q, k, v, spec)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(dtype)


def padded(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, spec: AttentionSpec) -> Tensor:
    """Attend in one call, with the documents padded for that call only. No shape depends on a value on the device."""
    tokens, positions = len(query), torch.arange(longest, device=query.device)
    sources = offsets[:-1, None] + positions
    is_real = sources < offsets[1:, None]
    sources = sources.clamp(max=tokens - 1)
    q, k, v = (repeated(tensor, query)[sources].transpose(1, 2) for tensor in (query, key, value))
    # Padding may look at padding, since a query that sees nothing gives NaN in some kernels.
    visible = spec.visible(positions, positions) & (is_real[:, None, None, :] | ~is_real[:, None, :, None])
    output = dense(q, k, v, visible, spec).transpose(1, 2).flatten(0, 1)
    return output[torch.nonzero_static(is_real.flatten(), size=tokens)[:, 0]]


def listed(prompts: Tensor | None) -> list[int] | None:
    return None if prompts is None else prompts.tolist()


def at_least_fp32(states: Tensor) -> Tensor:
    """Upcast for a CPU, where attention's 16-bit backward pass is slower than the casts plus the work in fp32."""
    return states.to(torch.promote_types(states.dtype, torch.float32))


def repeated(states: Tensor, query: Tensor) -> Tensor:
    """Repeat the heads of keys or values to match the query's."""
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def _segments(
    lengths: Sequence[int], prompts: Sequence[int], query: Tensor, key: Tensor, value: Tensor
) -> Iterator[list[Tensor]]:
    """Yield each segment as a batch of one, with its prompt's keys and values before its own."""
    queries, keys, values = (tensor.split(list(lengths)) for tensor in (query, key, value))
    for index, prompt in enumerate(prompts):
        k, v = (
            torch.cat([parts[index - 1][:prompt], parts[index]]) if prompt else parts[index] for parts in (keys, values)
        )
        yield [tensor[None].transpose(1, 2) for tensor in (queries[index], k, v)]


def _with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, spec: AttentionSpec, *, is_unmasked: bool
) -> Tensor:
    """Treat the sink as one more key, scored through a few extra channels, so that any kernel can compute it."""
    scores = (sinks.float() / (spec.scale * _SINK_CHANNELS))[:, None, None].expand(*query.shape[:3], _SINK_CHANNELS)
    query, value_size = torch.cat([query, scores.to(query.dtype)], dim=3), value.shape[3]
    key, value = pad(key, (0, _SINK_CHANNELS)), pad(value, (0, _SINK_CHANNELS))
    sink = key.new_zeros(*key.shape[:2], 1, key.shape[3])
    sink[..., -_SINK_CHANNELS:] = 1
    if not is_unmasked:
        return _in_blocks(query, key, value, spec, sink)[..., :value_size]
    # As a token before the document, it needs no mask.
    query, value = pad(query, (0, 0, 1, 0)), pad(value, (0, 0, 1, 0))
    return dense(query, torch.cat([sink, key], dim=2), value, None, spec)[:, :, 1:, :value_size]


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sink: Tensor | None = None) -> Tensor:
    """Attend a block of queries at a time, so that a window's or cap's mask covers only the keys within reach.

    The queries are those of the last keys.
    """
    length, first = key.shape[2], key.shape[2] - query.shape[2]
    behind = (spec.window or length) - 1
    ahead = 0 if spec.is_causal else behind
    positions = torch.arange(length, device=query.device)
    outputs = []
    for start in range(first, length, _QUERY_BLOCK):
        rows, columns = slice(start, start + _QUERY_BLOCK), slice(max(0, start - behind), start + _QUERY_BLOCK + ahead)
        k, v, visible = key[:, :, columns], value[:, :, columns], spec.visible(positions[rows], positions[columns])
        if sink is not None:
            k, v, visible = torch.cat([sink, k], dim=2), pad(v, (0, 0, 1, 0)), pad(visible, (1, 0), value=True)
        outputs.append(dense(query[:, :, rows.start - first : rows.stop - first], k, v, visible, spec))
    return torch.cat(outputs, dim=2)


def dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Attend over (documents, heads, length, head size).

    A mask is boolean, or is added to the scores. It replaces the spec's causality and window.
    """
    is_causal, is_grouped = spec.is_causal and mask is None, key.shape[1] != query.shape[1]
    # No kernel of torch's has a cap, and its kernel for a CPU has no dropout.
    if spec.cap is not None or (spec.dropout and query.is_cpu):
        if is_causal:
            positions = torch.arange(query.shape[2], device=query.device)
            mask = spec.visible(positions, positions)
        return _eager_attention(query, key, value, mask, spec)
    return scaled_dot_product_attention(
        query, key, value, mask, spec.dropout, is_causal=is_causal, scale=spec.scale, enable_gqa=is_grouped
    )


def _eager_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec) -> Tensor:
    scores = query @ repeated(key, query).mT
    if spec.cap is not None:
        scores = torch.tanh(scores * (spec.scale / spec.cap)) * spec.cap
    elif spec.scale != 1:
        scores = scores * spec.scale
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    # A CPU's softmax computes in fp32 in any case, without a copy.
    weights = scores.softmax(dim=-1, dtype=None if scores.is_cpu else torch.float32).to(query.dtype)
    return ops.dropout(weights, spec.dropout) @ repeated(value, query)
