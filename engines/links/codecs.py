"""Codecs, which turn a micro-batch's activations or gradients into bytes and back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engines.links.activation_buffer import ActivationBuffer
from engines.links.quantiser import Encoding, Quantiser, Uncompressed


@dataclass(frozen=True)
class MicroBatchInfo:
    """What both ends know about a micro-batch. Its values have a row for each non-padding token, in example order."""

    lengths: Sequence[int]
    examples: Sequence[int] = ()
    epoch: int | None = None
    """None in evaluation."""
    repeated: Collection[int] = ()
    """Its examples that an earlier micro-batch of the step has too, as a small source of a mixture may cause."""

    @property
    def rows(self) -> int:
        return sum(self.lengths)


class Codec(Protocol):
    """Payloads are host tensors. Each is encoded once and decoded once, in the same order."""

    def size(self, info: MicroBatchInfo) -> int: ...

    def encode(self, values: Tensor, info: MicroBatchInfo) -> Tensor: ...

    def decode(self, payload: Tensor, info: MicroBatchInfo, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Direct:
    """Encodes each micro-batch independently. In evaluation, values are sent uncompressed."""

    channels: int
    uncompressed: Uncompressed
    in_training: Encoding

    def size(self, info: MicroBatchInfo) -> int:
        return self._encoding(info).size(info.rows, self.channels)

    def encode(self, values: Tensor, info: MicroBatchInfo) -> Tensor:
        return self._encoding(info).encode(values).cpu()

    def decode(self, payload: Tensor, info: MicroBatchInfo, device: torch.device) -> Tensor:
        return self._encoding(info).decode(payload.to(device), info.rows, self.channels)

    def _encoding(self, info: MicroBatchInfo) -> Encoding:
        return self.uncompressed if info.epoch is None else self.in_training


@dataclass(frozen=True)
class Delta:
    """AQ-SGD (arXiv 2206.01299): send the difference between an example's activations and their buffered values.

    The sender decodes its own payload with the same code as the receiver. That keeps the two activation buffers
    identical, and makes one visit's rounding error part of the next visit's difference. A payload holds the examples
    that are sent uncompressed, and then the differences of the others.
    """

    channels: int
    uncompressed: Uncompressed
    quantiser: Quantiser
    buffer: ActivationBuffer
    warmup_epochs: int

    def size(self, info: MicroBatchInfo) -> int:
        known = int(self._known_rows(info).sum())
        return self.uncompressed.size(info.rows - known, self.channels) + self.quantiser.size(known, self.channels)

    def encode(self, values: Tensor, info: MicroBatchInfo) -> Tensor:
        is_known, buffered = self._known_rows(info).to(values.device), self._read_buffer(info)
        deltas = values[is_known] - buffered.to(values.device)
        payload = torch.cat([self.uncompressed.encode(values[~is_known]), self.quantiser.encode(deltas)]).cpu()
        self._decode_and_store(payload, info, buffered)
        return payload

    def decode(self, payload: Tensor, info: MicroBatchInfo, device: torch.device) -> Tensor:
        return self._decode_and_store(payload, info, self._read_buffer(info)).to(device)

    def _decode_and_store(self, payload: Tensor, info: MicroBatchInfo, buffered: Tensor) -> Tensor:
        is_known, new = self._known_rows(info), info.rows - len(buffered)
        boundary = self.uncompressed.size(new, self.channels)
        values = torch.empty(info.rows, self.channels, dtype=torch.float32)
        values[~is_known] = self.uncompressed.decode(payload[:boundary], new, self.channels)
        values[is_known] = buffered + self.quantiser.decode(payload[boundary:], len(buffered), self.channels)
        # A step with a NaN or an infinity is skipped, and must not corrupt the buffer.
        if info.epoch is not None and values.isfinite().all():
            for example, rows in zip(info.examples, values.split(list(info.lengths)), strict=True):
                self.buffer.write(example, rows)
        return values

    def _known(self, info: MicroBatchInfo) -> list[bool]:
        if info.epoch is None:
            return [False] * len(info.lengths)
        for example, length in zip(info.examples, info.lengths, strict=True):
            self.buffer.check(example, length)
        is_warm = info.epoch >= self.warmup_epochs
        # The receiver needs this payload's size before it has decoded, and so buffered, the earlier micro-batches.
        return [is_warm and example in self.buffer and example not in info.repeated for example in info.examples]

    def _known_rows(self, info: MicroBatchInfo) -> Tensor:
        return torch.tensor(self._known(info)).repeat_interleave(torch.tensor(info.lengths))

    def _read_buffer(self, info: MicroBatchInfo) -> Tensor:
        known = [example for example, is_known in zip(info.examples, self._known(info), strict=False) if is_known]
        return torch.cat([torch.empty(0, self.channels), *map(self.buffer.read, known)])
