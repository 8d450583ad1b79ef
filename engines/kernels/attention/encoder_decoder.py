"""Attention for an encoder-decoder whose sources are packed into one row, and whose targets into another.

FlashAttention takes neither T5's relative position bias nor its gradient. So examples of similar lengths form *groups*,
which are padded for the call of attention alone. Every other layer runs on the real tokens only.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engines.kernels.attention import packed, sdpa
from engines.kernels.attention.packed import Documents, UnsupportedAttentionError
from engines.kernels.attention.sdpa import AttentionSpec

PACKED_PAIRS = "packed_pairs"

CALL_COST = {"cuda": 2**20, "cpu": 2**12}
"""The fixed cost of a call of attention, in scores for each head. Less padding than this is not worth another call."""

# For each new shape in bf16, oneDNN compiles a kernel, which a short text does not repay.
_BF16_FROM_LENGTH = 128


class PackedRow(TypedDict):
    """The sources or the targets of a micro-batch. It is a dict, so that its tensors move with the batch."""

    documents: dict[str, Any]
    """The result of `Documents.model_inputs`."""
    shapes: list[list[int]]
    """Each group's number of examples, and the length to which they are padded."""
    padded_from: Tensor | None
    """The token at each place of the groups, laid end to end. None if no group has padding."""
    places: Tensor | None
    """The place of each token in the groups."""
    masks: list[Tensor | None]
    """Which of each group's places are real, as (examples, 1, 1, length). None for a group with no padding."""


def packed_rows(sources: Sequence[int], targets: Sequence[int], call_cost: int) -> tuple[PackedRow, PackedRow]:
    """Lay out the examples that have these lengths. They group best if they are sorted by the source's length."""
    sizes = list(_group_sizes(sources, targets, call_cost))
    return _packed_row(sources, sizes), _packed_row(targets, sizes)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    own_row: PackedRow,
    source_row: PackedRow,
    position_bias: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Causal attention stays within `own_row`, and any other reads `source_row`.

    `position_bias` is that of the row's longest example. A shorter example's is its upper left corner.
    """
    _refuse_ignored({"attention_mask": attention_mask, **others})
    is_causal = bool(module.is_causal)
    key_row = own_row if is_causal else source_row
    if sliding_window is not None and not is_causal:
        # transformers' mask lets a token of an encoder see that many tokens on each side, besides itself.
        sliding_window += 1
    if key_row is own_row and position_bias is None and softcap is None and not dropout:
        options = {"scaling": scaling, "sliding_window": sliding_window, **own_row["documents"]}
        return packed.attend(module, query, key, value, None, **options)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    spec = AttentionSpec(
        query.shape[-1] ** -0.5 if scaling is None else scaling, is_causal, sliding_window, softcap, dropout
    )
    # A CPU's flash kernel is fastest in fp32. It has no dropout, and long matrix multiplications are fastest in bf16.
    is_long = key_row["documents"]["max_length_q"] >= _BF16_FROM_LENGTH
    is_upcast = query.is_cpu and not (dropout and is_long and dtype == torch.bfloat16)
    working = torch.promote_types(dtype, torch.float32) if is_upcast else dtype
    rows = (query, own_row), (key, key_row), (value, key_row)
    groups = zip(*(_groups(states.to(dtype), row, working) for states, row in rows), strict=True)
    outputs = []
    with torch.autocast(device, enabled=False):
        for (q, k, v), is_real in zip(groups, key_row["masks"], strict=True):
            if q.is_cuda:
                # The memory-efficient kernel, which takes a mask, takes no grouped heads.
                k, v = sdpa.repeated(k, q), sdpa.repeated(v, q)
            output = sdpa.dense(q, k, v, _mask(q, is_real, position_bias, spec), spec)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    joined = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(dtype)
    places = own_row["places"]
    return (joined.contiguous() if places is None else joined.index_select(0, places))[None], None


AttentionInterface.register(PACKED_PAIRS, attend)


def _refuse_ignored(keywords: dict[str, Any]) -> None:
    """The probe model's short inputs might not show the effect of ignoring an argument."""
    for name, given in keywords.items():
        if name != "position_ids" and not isinstance(given, bool | None):
            raise UnsupportedAttentionError(f"gives its attention `{name}`, which packed attention does not take")


def _group_sizes(sources: Sequence[int], targets: Sequence[int], call_cost: int) -> Iterator[int]:
    """Cut the examples into runs, each as long as its padding costs less than one more call."""

    def scores(source: int, target: int) -> int:
        return source * source + source * target + target * target

    size = needed = longest_source = longest_target = 0
    for source, target in zip(sources, targets, strict=True):
        padded = (size + 1) * scores(max(source, longest_source), max(target, longest_target))
        if padded - needed - scores(source, target) > call_cost:
            yield size
            size = needed = longest_source = longest_target = 0
        size, needed = size + 1, needed + scores(source, target)
        longest_source, longest_target = max(source, longest_source), max(target, longest_target)
    yield size


def _packed_row(lengths: Sequence[int], sizes: list[int]) -> PackedRow:
    groups = torch.tensor(lengths).split(sizes)
    masks = [torch.arange(int(group.max())) < group[:, None] for group in groups]
    is_real = torch.cat([mask.flatten() for mask in masks])
    has_padding = not is_real.all()
    return PackedRow(
        documents=Documents.model_inputs(lengths),
        shapes=[list(mask.shape) for mask in masks],
        # Padding repeats its example's last token, and adds exactly zero to that token's gradient.
        padded_from=is_real.cumsum(0) - 1 if has_padding else None,
        places=is_real.nonzero()[:, 0] if has_padding else None,
        masks=[None if mask.all() else mask[:, None, None] for mask in masks],
    )


def _groups(states: Tensor, row: PackedRow, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield each group of (1, heads, tokens, head size) states as (examples, heads, length, head size)."""
    tokens = states.squeeze(0).transpose(0, 1)
    if row["padded_from"] is not None:
        tokens = tokens.index_select(0, row["padded_from"])
    parts = tokens.to(dtype).split([examples * length for examples, length in row["shapes"]])
    for part, shape in zip(parts, row["shapes"], strict=True):
        yield part.unflatten(0, shape).transpose(1, 2)


def _mask(query: Tensor, is_real: Tensor | None, bias: Tensor | None, spec: AttentionSpec) -> Tensor | None:
    """Return what is added to a group's scores, or None if the spec says it all."""
    length = query.shape[2]
    # Padding comes last, so a causal mask hides it from every real token.
    visible = None if spec.is_causal else is_real
    if (spec.is_causal and bias is not None) or (spec.window is not None and spec.window < length):
        positions = torch.arange(length, device=query.device)
        near = spec.visible(positions, positions)
        visible = near if visible is None else near & visible
    if bias is not None:
        bias = bias[:, :, :length, :length].to(query.dtype)
    if visible is None:
        return bias
    # Padding may be further than a window from every real token, and a row of infinities would give NaN.
    hidden = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, torch.finfo(query.dtype).min / 2)
    return hidden if bias is None else bias + hidden
