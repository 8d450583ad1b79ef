"""The order of examples: a pure function of the seed and the epoch, with random access to any position.

Checkpoints store a position in this order, so the algorithm is part of their format and must never change.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from engines.system.seeds import derive

_ROUNDS = 8
_MASK = 2**64 - 1


class Permutation:
    """A shuffle of range(size) that stores no table: a Feistel network with cycle walking."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._half_bits = max(3, math.ceil((size - 1).bit_length() / 2))
        self._keys = [derive(seed, "order", epoch, number) for number in range(_ROUNDS)]

    def __getitem__(self, index: int) -> int:
        half = (1 << self._half_bits) - 1
        while True:
            left, right = index >> self._half_bits, index & half
            for key in self._keys:
                left, right = right, left ^ (_mix(right + key) & half)
            index = left << self._half_bits | right
            if index < self._size:
                return index


def _mix(value: int) -> int:
    """SplitMix64's finaliser."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


@dataclass(frozen=True)
class Position:
    """How far the data has been read: the completed epochs, and the examples of the current one."""

    epoch: int = 0
    offset: int = 0


class Draw(NamedTuple):
    """One example of a step. A small source of a mixture may give the same example twice in a step."""

    slot: int
    """Its place in the step."""
    example: int
    """Its index in the dataset."""
    epoch: int
    """The epoch of its source, which seeds its augmentation."""
    source: int = 0
    document: int = 0
    """Which of the example's documents is meant, where they go to micro-batches one by one."""


@dataclass(frozen=True)
class Sampler:
    """Divides each epoch of `size` examples into global batches. A batch never spans two epochs."""

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_from(0)

    def examples_at(self, position: Position) -> list[int]:
        """Return the dataset indices of the global batch that starts at `position`."""
        offsets = range(position.offset, min(position.offset + self.batch_size, self.size))
        if not self.shuffle:
            return list(offsets)
        permutation = Permutation(self.size, self.seed, position.epoch)
        return [permutation[offset] for offset in offsets]

    def draws_at(self, position: Position) -> list[Draw]:
        return [Draw(slot, example, position.epoch) for slot, example in enumerate(self.examples_at(position))]

    def advanced(self, position: Position, steps: int) -> Position:
        """Return the position `steps` optimizer steps after `position`."""
        left = self._steps_from(position.offset)
        if steps < left:
            return Position(position.epoch, position.offset + steps * self.batch_size)
        epochs, steps = divmod(steps - left, self.steps_per_epoch)
        return Position(position.epoch + 1 + epochs, steps * self.batch_size)

    def steps_until(self, epochs: float, position: Position) -> int:
        """Return the number of steps from `position` until `epochs` epochs are complete."""
        taken = (position.epoch + 1) * self.steps_per_epoch - self._steps_from(position.offset)
        return max(math.ceil(round(epochs * self.steps_per_epoch, 9)) - taken, 0)

    def epochs_at(self, position: Position) -> float:
        return position.epoch + position.offset / self.size

    def _steps_from(self, offset: int) -> int:
        full_batches, rest = divmod(max(self.size - offset, 0), self.batch_size)
        return full_batches + (rest > 0 and not self.drop_last)
