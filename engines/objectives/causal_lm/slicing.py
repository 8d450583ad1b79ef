"""A rank's slice of a packed micro-batch, for sequence parallelism, and the check that a model can run on slices.

The ranks of a group collate the same row. Each gives the model only its own tokens, with the complete row's document
boundaries, and scores only the predictions that are made from those tokens. Summing over the group then gives every
rank the row's loss or log-probabilities, of which its backward pass differentiates its own part.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from engines.data import IGNORE_INDEX
from engines.data.batch import Batch
from engines.kernels.attention import sdpa
from engines.kernels.attention.packed import Documents, Exchange, Kernel, strict_attention
from engines.kernels.attention.ulysses import SequenceGroup, slice_length
from engines.kernels.probe import LONGEST_DOCUMENT, documents
from engines.objectives.base import LossOutput
from engines.objectives.embedding_noise import sliced_noise
from engines.objectives.fast_paths import agrees, check_isolation, outputs_of

_SLICE, _OWN_TARGETS = "slice", "own_targets"
# It does not divide the probe's document, so the check covers padding too.
_PROBE_RANKS = 4


@dataclass(frozen=True)
class _Slice:
    group: SequenceGroup
    row_targets: int


def slice_batch(batch: Batch, group: SequenceGroup, *, has_spare_token: bool) -> Batch:
    """Return the batch with this rank's inputs, `positions` and `next_tokens`. Its labels and counts stay the row's.

    With `has_spare_token`, every slice ends in at least one token of padding. It shows a RoPE that depends on the
    input's length the row's highest position, and gives the label that the slice's last token predicts a place.
    """
    tokens, positions = batch.inputs["input_ids"].shape[1], batch.extras["positions"]
    length = slice_length(tokens, group.size)
    start, exchange = group.rank * length, functools.partial(group.attend, tokens=tokens)
    own = ((positions >= start) & (positions < start + length)).nonzero().squeeze(1)
    extras = {
        **batch.extras,
        **sliced_noise(batch, start, length, length + has_spare_token),
        "positions": positions[own] - start,
        "next_tokens": batch.extras["next_tokens"][own],
        _OWN_TARGETS: own,
        _SLICE: _Slice(group, len(positions)),
    }
    inputs = _slice_inputs(batch.inputs, start, length, length + has_spare_token, exchange)
    return replace(batch, inputs=inputs, extras=extras)


def with_own_labels(batch: Batch) -> Batch:
    """Slice the labels of a sliced batch too, where there is one for each token, and count its own targets."""
    labels = torch.full_like(batch.inputs["input_ids"], IGNORE_INDEX)
    # Without a spare token the last label has no place, and only `next_tokens` is complete.
    labels = pad(labels, (0, 1)).index_copy(1, batch.extras["positions"] + 1, batch.extras["next_tokens"][None])
    return replace(batch, labels=labels[:, :-1], targets=len(batch.extras["positions"]))


def row_loss(output: LossOutput, batch: Batch) -> LossOutput:
    """Collective if the batch is a slice. Return the complete row's loss, given the batch's."""
    if (own := batch.extras.get(_SLICE)) is None:
        return output
    return LossOutput(own.group.sum(output.loss), own.row_targets)


def row_values(values: Tensor, batch: Batch) -> Tensor:
    """Collective if the batch is a slice. Return a value for each of the row's `next_tokens`, given the batch's."""
    if (own := batch.extras.get(_SLICE)) is None:
        return values
    return own.group.sum(values.new_zeros(own.row_targets).index_copy(0, batch.extras[_OWN_TARGETS], values))


def check_slicing(probe: Any) -> str | None:
    """Check that tokens meet only in attention, and that a token's output does not depend on where its slice starts.

    Attention is replaced by a function of each token alone, so no other rank is needed.
    """
    name, (ids,) = type(probe).__name__, documents(probe, (LONGEST_DOCUMENT,))
    inputs = {"input_ids": ids[None], **Documents.model_inputs([len(ids)]), "use_cache": False}

    def outputs(start: int, length: int) -> Tensor:
        return outputs_of(probe, _slice_inputs(inputs, start, length, length, _keep_tokens_apart))[0]

    before, middle, after = ids.tensor_split([len(ids) // 2, len(ids) // 2 + 1])
    if check_isolation(probe, middle, [before, after], lambda: outputs(0, len(ids))[len(before)]):
        return f"{name} mixes tokens outside attention"
    length = slice_length(len(ids), _PROBE_RANKS)
    with strict_attention(probe):
        slices = torch.cat([outputs(rank * length, length) for rank in range(_PROBE_RANKS)])
        if not agrees(slices[: len(ids)], outputs(0, len(ids))):
            return f"{name} gives a token other outputs in a slice than in the complete row"
    return None


def _slice_inputs(inputs: dict[str, Any], start: int, length: int, width: int, exchange: Exchange) -> dict[str, Any]:
    """Return the model's inputs for up to `length` tokens from `start` on, padded to `width`."""
    ids, positions = (inputs[name][:, start : start + length] for name in ("input_ids", "position_ids"))
    padding = 0, width - ids.shape[1]
    return {
        **inputs,
        # A token of the row: the padding token's embedding may be zero, where Gemma 3n's gradient is NaN.
        "input_ids": pad(ids, padding, value=int(inputs["input_ids"][0, -1])),
        "position_ids": pad(positions, padding, value=int(inputs["position_ids"].max())),
        "documents": replace(inputs["documents"], exchange=exchange),
    }


def _keep_tokens_apart(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """A product of the query and the key would hide a wrong position, since RoPE turns both alike."""
    return sdpa.repeated(value, query) + (query + sdpa.repeated(key, query)).sum(dim=2, keepdim=True)
