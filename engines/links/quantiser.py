"""Encodes a matrix as bytes, either uncompressed or quantised to a few bits per value."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

_CLIPPING_FACTORS = (1.0, 0.8, 0.64, 0.5, 0.38, 0.27)


class Encoding(Protocol):
    """Values have the shape (rows, channels). A payload is a flat uint8 tensor on the same device."""

    def size(self, rows: int, channels: int) -> int: ...

    def encode(self, values: Tensor) -> Tensor: ...

    def decode(self, payload: Tensor, rows: int, channels: int) -> Tensor:
        """Return fp32 values, which are bit-identical on any CPU."""


@dataclass(frozen=True)
class Uncompressed:
    dtype: torch.dtype

    def size(self, rows: int, channels: int) -> int:
        return rows * channels * self.dtype.itemsize

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).reshape(-1).view(torch.uint8)

    def decode(self, payload: Tensor, rows: int, channels: int) -> Tensor:
        # The copy also aligns a payload that is a slice of a longer one.
        return payload.clone().view(self.dtype).view(rows, channels).float()


@dataclass(frozen=True)
class Quantiser:
    """Evenly spaced levels from -scale to scale, with a scale for each channel. The payload is scales, then codes.

    - `nearest`: the scale is the channel's largest magnitude. Every operation is exact, so any CPU gives these bytes.
    - `fitted`: the scale is shrunk, and the largest values clipped, as far as that lowers the squared error.
    - `stochastic`: unbiased, so that small gradients accumulate and are not lost. From 2 bits on, one code is
      given up to have a level at zero: the many tokens with next to no gradient would otherwise be given noise.

    If a channel holds a NaN or an infinity, none of its decoded values is finite.
    """

    bits: int
    rounding: Literal["nearest", "fitted", "stochastic"]

    @property
    def levels(self) -> int:
        if self.rounding == "stochastic" and self.bits > 1:
            return 2**self.bits - 1
        return 2**self.bits

    def size(self, rows: int, channels: int) -> int:
        return 2 * channels + math.ceil(rows * channels * self.bits / 8) if rows else 0

    def encode(self, values: Tensor) -> Tensor:
        if not len(values):
            return values.new_empty(0, dtype=torch.uint8)
        values = values.float()
        largest = values.abs().amax(dim=0)
        scales = self._fitted(values, largest) if self.rounding == "fitted" else _round_up_to_bf16(largest)
        codes = self._codes(values, scales.float()).nan_to_num_().to(torch.uint8)
        return torch.cat([scales.view(torch.uint8), pack(codes.flatten(), self.bits)])

    def decode(self, payload: Tensor, rows: int, channels: int) -> Tensor:
        if not rows:
            return payload.new_empty((0, channels), dtype=torch.float32)
        scales = payload[: 2 * channels].clone().view(torch.bfloat16).float()
        codes = unpack(payload[2 * channels :], self.bits, rows * channels)
        return self._values(codes.view(rows, channels).float(), scales)

    def _codes(self, values: Tensor, scales: Tensor) -> Tensor:
        middle = (self.levels - 1) / 2
        positions = (values / scales.where(scales != 0, 1)).mul_(middle).add_(middle)
        if self.rounding == "stochastic":
            below = positions.floor()
            positions = below + (torch.rand_like(positions) < positions - below)
        return positions.round_().clamp_(0, self.levels - 1)

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        middle = (self.levels - 1) / 2
        return codes.sub_(middle).div_(middle).mul_(scales)

    def _fitted(self, values: Tensor, largest: Tensor) -> Tensor:
        # With more levels, clipping gains next to nothing.
        tried = [_round_up_to_bf16(largest * factor) for factor in _CLIPPING_FACTORS[: max(7 - self.bits, 1)]]
        if len(tried) == 1:
            return tried[0]
        unit = largest.where(largest != 0, 1)
        rounded = (self._values(self._codes(values, scales.float()), scales.float()) for scales in tried)
        errors = torch.stack([each.sub_(values).div_(unit).square_().sum(dim=0) for each in rounded])
        return torch.stack(tried).gather(0, errors.argmin(dim=0, keepdim=True))[0]


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack flat uint8 codes into `bits` bits each, with no gaps and the lowest bit first."""
    if bits == 8:
        return codes
    eights = torch.nn.functional.pad(codes, (0, -len(codes) % 8)).view(-1, 8).long()
    words = (eights << _bit_offsets(bits, codes.device)).sum(dim=1)
    return words.view(torch.uint8).view(-1, 8)[:, :bits].flatten()[: math.ceil(len(codes) * bits / 8)]


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    if bits == 8:
        return packed
    groups = torch.nn.functional.pad(packed, (0, -len(packed) % bits)).view(-1, bits)
    words = torch.nn.functional.pad(groups, (0, 8 - bits)).view(torch.int64)
    return (words >> _bit_offsets(bits, packed.device) & 2**bits - 1).to(torch.uint8).flatten()[:count]


def _bit_offsets(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8 * bits, bits, device=device)


def _round_up_to_bf16(scales: Tensor) -> Tensor:
    """Round the scales up to bfloat16. It has fp32's range, whereas float16 would flush a small scale to zero."""
    rounded = scales.bfloat16()
    return rounded.where(rounded.float() >= scales, rounded.nextafter(torch.full_like(rounded, math.inf)))
