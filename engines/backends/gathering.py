"""Gathers unsharded tensors from the slices that the ranks hold."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from engines.backends.slice_table import HeldSlice, SliceTable
from engines.backends.slices import LocalSlice, read_slice, write_slice
from engines.distributed.world import World


class Gatherer:
    """Collective: construct it, and call `to_each` and `to_all`, on all ranks alike. `slices` are this rank's."""

    def __init__(self, world: World, shapes: Mapping[str, torch.Size], slices: Mapping[str, LocalSlice]) -> None:
        self.world, self._shapes, self._mine = world, shapes, slices
        held = {name: HeldSlice(s.start, len(s.values), s.columns, s.values.dtype) for name, s in slices.items()}
        self._table = SliceTable(world, shapes, held)

    def to_each(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """Rank r gets the tensors named in `wanted[r]`, on the host. Do not write to them: they may be the model's."""
        rank, mine, sends, arriving = self.world.rank, {}, [], []
        # Each rank starts with another receiver, or all would queue for the first while the others had nothing to do.
        for receiver in sorted(range(len(wanted)), key=lambda receiver: (receiver - rank) % self.world.size):
            for name in wanted[receiver]:
                if receiver != rank:
                    if rank in self._senders(name, receiver):
                        sends.append((receiver, self._mine[name].values))
                elif self._holds_all(name)[rank]:
                    mine[name] = self._mine[name].values.cpu().view(self._shapes[name])
                else:
                    sources = self._sources(name, receiver)
                    mine[name] = torch.empty(self._shapes[name], dtype=sources[0][1].dtype)
                    arriving += [
                        (sender, held, mine[name], self._receive_buffer(name, mine[name], sender, held))
                        for sender, held in sources
                    ]
        self.world.exchange(sends, [(sender, buffer) for sender, _, _, buffer in arriving if sender != rank])
        for _, held, unsharded, buffer in arriving:
            _copy_into_place(unsharded, held, buffer)
        return mine

    def to_all(self, name: str) -> Tensor:
        """Every rank gets this tensor, on the host."""
        if self._holds_all(name).all():
            return self._mine[name].values.cpu().view(self._shapes[name])
        sources = self._sources(name, 0)
        unsharded = torch.empty(self._shapes[name], dtype=sources[0][1].dtype)
        for sender, held in sources:
            buffer = self._receive_buffer(name, unsharded, sender, held)
            self.world.broadcast(buffer, source=sender)
            _copy_into_place(unsharded, held, buffer)
        return unsharded

    def values_for(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """The values of this rank that `to_each(wanted)` reads, by name."""
        return {
            name: self._mine[name].values
            for receiver, names in enumerate(wanted)
            for name in names
            if self.world.rank in self._senders(name, receiver)
        }

    def reading(self, copies: Mapping[str, Tensor], world: World) -> Self:
        """A gatherer that reads copies of `values_for`, and sends them over another group of the same ranks."""
        other = copy.copy(self)
        other.world, other._mine = world, {name: replace(self._mine[name], values=copies[name]) for name in copies}
        return other

    def _holds_all(self, name: str) -> np.ndarray:
        """For each rank, whether it does."""
        return self._table.sizes(name) == self._shapes[name].numel()

    def _senders(self, name: str, receiver: int) -> np.ndarray:
        """One holder for each distinct slice: the receiver itself, or else the rank that is nearest to it."""
        return self._table.holders(name, np.abs(np.arange(self.world.size) - receiver))

    def _sources(self, name: str, receiver: int) -> list[tuple[int, HeldSlice]]:
        senders = self._senders(name, receiver)
        return list(zip(senders.tolist(), self._table.slices(name, senders), strict=True))

    def _receive_buffer(self, name: str, unsharded: Tensor, sender: int, held: HeldSlice) -> Tensor:
        """Where a slice is received: in place, unless it has columns. This rank's own slice is copied in at once."""
        buffer = unsharded.new_empty(held.size) if held.columns else read_slice(unsharded, held.start, held.size, None)
        return buffer.copy_(self._mine[name].values) if sender == self.world.rank else buffer


def _copy_into_place(unsharded: Tensor, held: HeldSlice, buffer: Tensor) -> None:
    if held.columns:
        write_slice(unsharded, held.start, buffer, held.columns)
