"""Runs an encoder-decoder's own forward pass on a packed row of sources and a packed row of targets.

Besides attention, only positions tie a token to its row. The model computes them for the longest example alone, as
embeddings or as T5's bias, and every example takes its part of those.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels.attention.encoder_decoder import PACKED_PAIRS, PackedRow
from engines.models import transformers_adapter
from engines.models.overriding import overriding

ROWS = "packed_rows"
"""The model's keyword for the `PackedRow` of the sources and that of the targets."""


@contextmanager
def applied(model: Any) -> Iterator[None]:
    """Make a transformers model take `ROWS`. The rows come with each call, so a recomputed layer has them too."""
    with ExitStack() as exits:
        for side, stack in enumerate((model.get_encoder(), model.get_decoder())):
            exits.enter_context(transformers_adapter.using_attention(stack, PACKED_PAIRS))
            exits.enter_context(overriding(stack, forward=functools.partial(_run_stack, stack, side)))
        for module in model.modules():
            if getattr(module, "has_relative_attention_bias", None) is True:
                exits.enter_context(overriding(module, forward=functools.partial(_attend_with_bias, module)))
            elif hasattr(module, "has_relative_attention_bias"):
                # In place of a bias, T5 would fill a tensor with a zero for every pair of the rows' tokens.
                exits.enter_context(overriding(module, has_relative_attention_bias=True, compute_bias=_no_bias))
        yield


def _run_stack(stack: Any, side: int, /, *args: Any, **kwargs: Any) -> Any:
    rows = kwargs.pop(ROWS)
    kwargs |= {"own_row": rows[side], "source_row": rows[0]}
    positions, longest = rows[side]["documents"]["position_ids"], _longest(rows[side])
    if not hasattr(stack, "embed_positions"):
        if _takes_positions(type(stack).forward):
            kwargs["position_ids"] = positions
        return type(stack).forward(stack, *args, **kwargs)
    embed = functools.partial(_embed_positions, stack.embed_positions, positions[0], longest)
    with overriding(stack.embed_positions, forward=embed):
        return type(stack).forward(stack, *args, **kwargs)


@functools.cache
def _takes_positions(forward: Any) -> bool:
    return "position_ids" in inspect.signature(forward).parameters


def _embed_positions(module: nn.Module, positions: Tensor, longest: int, /, *args: Any, **kwargs: Any) -> Tensor:
    """BART and its kin pass the row's shape, ids, states or positions, each in its own way, to tell its length."""

    def shortened(given: Any) -> Any:
        if isinstance(given, tuple):
            return torch.Size([1, longest])
        if not isinstance(given, Tensor):
            return given
        if given.ndim == 1:
            return given[:longest]
        # M2M100 gives no position to a padding token. One in the row's first text must not shift the other texts'.
        return torch.full_like(given[:, :longest], -1)

    table = type(module).forward(module, *map(shortened, args), **{k: shortened(v) for k, v in kwargs.items()})
    # Unlike `index_select`, an embedding sums its gradient in a fixed order on a GPU.
    return nn.functional.embedding(positions, table.flatten(0, -2))[None]


def _attend_with_bias(attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    longest = _longest(kwargs["own_row"])

    def bias(*_: Any, device: torch.device | None = None, **__: Any) -> Tensor:
        # The bias depends only on the distance. One query in the middle of the keys has every distance once.
        by_distance = type(attention).compute_bias(attention, 1, 2 * longest - 1, device, past_seen_tokens=longest - 1)
        return by_distance[:, :, 0].float().contiguous().unfold(2, longest, 1).flip(2).contiguous()

    with overriding(attention, compute_bias=bias):
        return type(attention).forward(attention, *args, **kwargs)


def _no_bias(*_: Any, **__: Any) -> None:
    return None


def _longest(row: PackedRow) -> int:
    return row["documents"]["max_length_q"]
