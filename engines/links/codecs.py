"""How one direction of a cut turns a micro-batch's values into bytes, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engines.links.activation_buffer import ActivationBuffer
from engines.links.quantiser import Encoding, Quantiser, Uncompressed


@dataclass(frozen=True)
class MicroBatchInfo:
    """What both ends know of a micro-batch: its values have a row for each real token, example after example."""

    lengths: Sequence[int]
    examples: Sequence[int] = ()
    epoch: int | None = None
    """None in evaluation."""

    @property
    def rows(self) -> int:
        return sum(self.lengths)


class Codec(Protocol):
    """A payload is on the host. Each is encoded once and decoded once, in the same order."""

    def size(self, load: MicroBatchInfo) -> int: ...

    def encode(self, values: Tensor, load: MicroBatchInfo) -> Tensor: ...

    def decode(self, payload: Tensor, load: MicroBatchInfo, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Direct:
    """Each micro-batch by itself. Evaluation goes whole."""

    channels: int
    whole: Uncompressed
    in_training: Encoding

    def size(self, load: MicroBatchInfo) -> int:
        return self._encoding(load).size(load.rows, self.channels)

    def encode(self, values: Tensor, load: MicroBatchInfo) -> Tensor:
        return self._encoding(load).encode(values).cpu()

    def decode(self, payload: Tensor, load: MicroBatchInfo, device: torch.device) -> Tensor:
        return self._encoding(load).decode(payload.to(device), load.rows, self.channels)

    def _encoding(self, load: MicroBatchInfo) -> Encoding:
        return self.whole if load.epoch is None else self.in_training


@dataclass(frozen=True)
class Delta:
    """AQ-SGD (arXiv 2206.01299): send how an example's activations differ from what both ends remember of them.

    The sender decodes its own payload, by the very code that the receiver runs. That keeps the two memories identical,
    and makes one visit's rounding error a part of the next visit's difference. A payload has the examples that go
    whole, and then the differences of the others.
    """

    channels: int
    whole: Uncompressed
    quantiser: Quantiser
    buffer: ActivationBuffer
    warmup_epochs: int

    def size(self, load: MicroBatchInfo) -> int:
        known = int(self._known_rows(load).sum())
        return self.whole.size(load.rows - known, self.channels) + self.quantiser.size(known, self.channels)

    def encode(self, values: Tensor, load: MicroBatchInfo) -> Tensor:
        is_known, remembered = self._known_rows(load).to(values.device), self._remembered(load)
        changes = values[is_known] - remembered.to(values.device)
        payload = torch.cat([self.whole.encode(values[~is_known]), self.quantiser.encode(changes)]).cpu()
        self._advance(payload, load, remembered)
        return payload

    def decode(self, payload: Tensor, load: MicroBatchInfo, device: torch.device) -> Tensor:
        return self._advance(payload, load, self._remembered(load)).to(device)

    def _advance(self, payload: Tensor, load: MicroBatchInfo, remembered: Tensor) -> Tensor:
        is_known, new = self._known_rows(load), load.rows - len(remembered)
        border = self.whole.size(new, self.channels)
        values = torch.empty(load.rows, self.channels, dtype=torch.float32)
        values[~is_known] = self.whole.decode(payload[:border], new, self.channels)
        values[is_known] = remembered + self.quantiser.decode(payload[border:], len(remembered), self.channels)
        # A step with a value that is not finite is skipped, and must not spoil the examples' later visits.
        if load.epoch is not None and values.isfinite().all():
            for example, rows in zip(load.examples, values.split(list(load.lengths)), strict=True):
                self.buffer.write(example, rows)
        return values

    def _known(self, load: MicroBatchInfo) -> list[bool]:
        if load.epoch is None:
            return [False] * len(load.lengths)
        for example, length in zip(load.examples, load.lengths, strict=True):
            self.buffer.check(example, length)
        return [load.epoch >= self.warmup_epochs and example in self.buffer for example in load.examples]

    def _known_rows(self, load: MicroBatchInfo) -> Tensor:
        return torch.tensor(self._known(load)).repeat_interleave(torch.tensor(load.lengths))

    def _remembered(self, load: MicroBatchInfo) -> Tensor:
        known = [example for example, is_known in zip(load.examples, self._known(load), strict=False) if is_known]
        return torch.cat([torch.empty(0, self.channels), *map(self.buffer.read, known)])
