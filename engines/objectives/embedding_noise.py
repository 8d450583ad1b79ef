"""NEFTune: uniform noise on the token embeddings, in training.

Each value is a hash of the seed, the step, its text's tokens, and its own token and position. A generator would give
other values for another packing, another slice or another kind of device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import pad

from engines.data.batch import Batch
from engines.data.loader import MicroBatch
from engines.settings import Settings
from engines.system.seeds import derive

NOISE = "noise"
"""In a batch's `extras`: two tensors shaped like the input ids, and two more for an encoder-decoder's decoder. They
hold what each token's noise is hashed from, and alpha / sqrt(its text's length)."""

# MurmurHash3's multipliers and the golden ratio, as signed 32-bit numbers.
_FIRST, _SECOND, _GOLDEN = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B9 - 2**32


class Text(NamedTuple):
    """Tokens whose noise has one scale. Only `places` may depend on how the batch is laid out."""

    places: Tensor
    """Among the flattened ids."""
    positions: Tensor
    """From 0. The highest gives the text's length."""
    tokens: Tensor
    """What tells this text from others."""


Texts = Callable[[Batch], Sequence[tuple[Tensor, Sequence[Text]]]]
"""Gives a batch's input ids with their texts, and then any decoder's."""


@dataclass(frozen=True)
class EmbeddingNoise:
    stacks: Sequence[Any]
    """The model, or its encoder and its decoder."""
    texts: Texts
    alpha: float
    seed: int

    @classmethod
    def of(cls, stacks: Sequence[Any], texts: Texts, settings: Settings) -> "EmbeddingNoise | None":
        if not settings.neftune_noise_alpha or not all(hasattr(stack, "get_input_embeddings") for stack in stacks):
            return None
        return cls(stacks, texts, settings.neftune_noise_alpha, settings.seed)

    def drawn(self, micro_batches: Sequence[MicroBatch], step: int) -> list[MicroBatch]:
        """Return a training step's micro-batches, on the host, with what `applied` makes their noise from."""
        seed = derive(self.seed, "neftune", step)

        def with_keys(batch: Batch) -> Batch:
            noise = [self._keys_and_bounds(ids, texts, seed) for ids, texts in self.texts(batch)]
            return replace(batch, extras={**batch.extras, NOISE: noise})

        return [replace(micro, batch=with_keys(micro.batch)) for micro in micro_batches]

    @contextmanager
    def applied(self, batch: Batch) -> Iterator[None]:
        """Add the batch's noise in a forward pass. A batch that is evaluated has none."""
        if NOISE not in batch.extras:
            yield
            return
        side = 0

        def enter_decoder(module: nn.Module, args: Any) -> None:
            nonlocal side
            side = 1

        def add(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            keys, bounds = batch.extras[NOISE][side]
            # A multimodal model also looks up single tokens.
            if output.shape[:-1] != keys.shape:
                return output
            return output + noise_of(keys, bounds, output.shape[-1]).to(output.dtype)

        with ExitStack() as hooks:
            # An encoder and its decoder may have one module for both.
            for embeddings in {stack.get_input_embeddings() for stack in self.stacks}:
                hooks.enter_context(embeddings.register_forward_hook(add))
            for decoder in self.stacks[1:]:
                hooks.enter_context(decoder.register_forward_pre_hook(enter_decoder))
            yield

    def _keys_and_bounds(self, ids: Tensor, texts: Sequence[Text], seed: int) -> tuple[Tensor, ...]:
        keys, bounds = torch.zeros(ids.numel(), dtype=torch.int32), torch.zeros(ids.numel())
        for places, positions, tokens in texts:
            start = xxhash.xxh3_64_intdigest(tokens.long().numpy().tobytes(), seed) % 2**32 - 2**31
            keys[places] = positions.int() * _GOLDEN + start
            bounds[places] = self.alpha / math.sqrt(int(positions.max()) + 1)
        both = _mixed(_mixed(keys).view(ids.shape) + ids.int()), bounds.view(ids.shape)
        # A copy to the GPU is asynchronous only from pinned memory.
        return tuple(values.pin_memory() if ids.is_pinned() else values for values in both)


def noise_of(keys: Tensor, bounds: Tensor, hidden_size: int) -> Tensor:
    counters = torch.arange(hidden_size, dtype=torch.int32, device=keys.device).mul_(_GOLDEN)
    signed = _mixed(keys[..., None] + counters).float()
    return signed.mul_(bounds[..., None] / (2**31 * math.sqrt(hidden_size)))


def sliced_noise(batch: Batch, start: int, length: int, width: int) -> dict[str, Any]:
    """Return the extras for up to `length` tokens from `start` on, padded to `width`."""
    if NOISE not in batch.extras:
        return {}
    own = [values[:, start : start + length] for values in batch.extras[NOISE][0]]
    return {NOISE: [tuple(pad(values, (0, width - values.shape[1])) for values in own)]}


def documents_in(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[Text]:
    """Return a text for each document, whether they are padded under a mask or packed with their positions."""
    places, flat = torch.arange(ids.numel()).view(ids.shape), ids.flatten()
    rows = list(places.unbind())
    if mask is not None and mask.shape == ids.shape:
        rows = [row[is_real] for row, is_real in zip(places, mask.bool(), strict=True) if is_real.any()]
    elif positions is not None and positions.shape == ids.shape:
        positions = positions.flatten()
        starts = (positions[1:] == 0).nonzero().flatten() + 1
        return [
            Text(own, positions[own] - positions[own[0]], flat[own]) for own in places.flatten().tensor_split(starts)
        ]
    return [Text(own, torch.arange(len(own)), flat[own]) for own in rows]


def texts_of_inputs(batch: Batch) -> list[tuple[Tensor, list[Text]]]:
    """The `Texts` of a causal language model."""
    ids = batch.inputs["input_ids"]
    return [(ids, documents_in(ids, batch.inputs.get("attention_mask"), batch.inputs.get("position_ids")))]


def _mixed(values: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. The masks make the shifts of these signed numbers logical ones."""
    values.bitwise_xor_((values >> 16).bitwise_and_(0xFFFF)).mul_(_FIRST)
    values.bitwise_xor_((values >> 13).bitwise_and_(0x7FFFF)).mul_(_SECOND)
    return values.bitwise_xor_((values >> 16).bitwise_and_(0xFFFF))
