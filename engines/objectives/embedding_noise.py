"""NEFTune: uniform noise on the token embeddings, in training.

Each value is a hash of the seed, the step, its document's tokens and its place in that document. A generator would give
other values for another packing, another slice or another kind of device.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import pad

from engines.data.batch import Batch
from engines.data.loader import MicroBatch
from engines.settings import Settings
from engines.system.seeds import derive

NOISE_KEYS, NOISE_BOUNDS = "noise_keys", "noise_bounds"
"""In a batch's `extras`, for each token: what its noise is hashed from, and alpha / sqrt(its document's tokens)."""

# MurmurHash3's multipliers and the golden ratio, as signed 32-bit numbers.
_FIRST, _SECOND, _GOLDEN = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B9 - 2**32


@dataclass(frozen=True)
class EmbeddingNoise:
    embeddings: nn.Module
    alpha: float
    seed: int

    @classmethod
    def of(cls, model: Any, settings: Settings) -> "EmbeddingNoise | None":
        if not settings.neftune_noise_alpha or not hasattr(model, "get_input_embeddings"):
            return None
        return cls(model.get_input_embeddings(), settings.neftune_noise_alpha, settings.seed)

    def drawn(self, micro_batches: Sequence[MicroBatch], step: int) -> list[MicroBatch]:
        """Return a training step's micro-batches, on the host, with what `applied` makes their noise from."""
        seed = derive(self.seed, "neftune", step)
        return [replace(micro, batch=self._with_keys(micro.batch, seed)) for micro in micro_batches]

    @contextmanager
    def applied(self, batch: Batch) -> Iterator[None]:
        """Add the batch's noise in a forward pass. A batch that is evaluated has none."""

        def add(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            # A multimodal model also looks up single tokens.
            if NOISE_KEYS not in batch.extras or output.shape[:-1] != batch.extras[NOISE_KEYS].shape:
                return output
            return output + noise_of(batch, output.shape[-1]).to(output.dtype)

        with self.embeddings.register_forward_hook(add):
            yield

    def _with_keys(self, batch: Batch, seed: int) -> Batch:
        ids = batch.inputs["input_ids"]
        keys, bounds = torch.zeros(ids.numel(), dtype=torch.int32), torch.zeros(ids.numel())
        for places in _documents(batch.inputs):
            start = xxhash.xxh3_64_intdigest(ids.flatten()[places].long().numpy().tobytes(), seed) % 2**32 - 2**31
            keys[places] = _counters(len(places), ids.device) + start
            bounds[places] = self.alpha / math.sqrt(len(places))
        extras = {NOISE_KEYS: _mixed(keys).view(ids.shape), NOISE_BOUNDS: bounds.view(ids.shape)}
        # A copy to the GPU is asynchronous only from pinned memory.
        extras = {name: values.pin_memory() if ids.is_pinned() else values for name, values in extras.items()}
        return replace(batch, extras={**batch.extras, **extras})


def noise_of(batch: Batch, hidden_size: int) -> Tensor:
    keys, bounds = batch.extras[NOISE_KEYS], batch.extras[NOISE_BOUNDS]
    signed = _mixed(keys[..., None] + _counters(hidden_size, keys.device)).float()
    return signed.mul_(bounds[..., None] / (2**31 * math.sqrt(hidden_size)))


def sliced_noise(batch: Batch, start: int, length: int, width: int) -> dict[str, Tensor]:
    """Return the extras for up to `length` tokens from `start` on, padded to `width`."""
    names = batch.extras.keys() & {NOISE_KEYS, NOISE_BOUNDS}
    own = {name: batch.extras[name][:, start : start + length] for name in names}
    return {name: pad(values, (0, width - values.shape[1])) for name, values in own.items()}


def _documents(inputs: dict[str, Any]) -> Sequence[Tensor]:
    """Return the places of each document's tokens among the flattened ids, whether they are packed or padded."""
    ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
    places = torch.arange(ids.numel()).view(ids.shape)
    if mask is not None and mask.shape == ids.shape:
        return [row[is_real] for row, is_real in zip(places, mask.bool(), strict=True) if is_real.any()]
    if positions is not None and positions.shape == ids.shape:
        return places.flatten().tensor_split((positions.flatten()[1:] == 0).nonzero().flatten() + 1)
    return places.unbind()


def _counters(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device).mul_(_GOLDEN)


def _mixed(values: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. The masks make the shifts of these signed numbers logical ones."""
    values.bitwise_xor_((values >> 16).bitwise_and_(0xFFFF)).mul_(_FIRST)
    values.bitwise_xor_((values >> 13).bitwise_and_(0x7FFFF)).mul_(_SECOND)
    return values.bitwise_xor_((values >> 16).bitwise_and_(0xFFFF))
