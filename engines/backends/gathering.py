"""Gathers unsharded tensors from the slices that the ranks hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engines.backends.slices import Columns, LocalSlice, read_slice, write_slice
from engines.distributed.world import World


class _Source(NamedTuple):
    rank: int
    start: int
    size: int
    columns: Columns
    dtype: torch.dtype


class Gatherer:
    """Collective: construct it, and call its methods, on all ranks alike. `slices` are this rank's."""

    def __init__(self, world: World, shapes: Mapping[str, torch.Size], slices: Mapping[str, LocalSlice]) -> None:
        self._world, self._shapes, self._mine = world, shapes, slices
        self._held = world.gather(
            {
                name: [local.start, len(local.values), local.columns, str(local.values.dtype).removeprefix("torch.")]
                for name, local in slices.items()
            }
        )

    def to_each(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """Rank r gets the tensors named in `wanted[r]`, on the host. Do not write to them: they may be the model's."""
        rank, mine, sends, arriving = self._world.rank, {}, [], []
        for receiver, names in enumerate(wanted):
            for name in names:
                sources = self._sources(name, receiver)
                if receiver != rank:
                    sends += [(receiver, self._mine[name].values) for source in sources if source.rank == rank]
                elif self._holds_all(rank, name):
                    mine[name] = self._mine[name].values.cpu().view(self._shapes[name])
                else:
                    mine[name] = torch.empty(self._shapes[name], dtype=sources[0].dtype)
                    arriving += [
                        (mine[name], source, self._receive_buffer(name, mine[name], source)) for source in sources
                    ]
        self._world.exchange(sends, [(source.rank, buffer) for _, source, buffer in arriving if source.rank != rank])
        for unsharded, source, buffer in arriving:
            _copy_into_place(unsharded, source, buffer)
        return mine

    def to_all(self, name: str) -> Tensor:
        """Every rank gets this tensor, on the host."""
        if all(self._holds_all(rank, name) for rank in range(self._world.size)):
            return self._mine[name].values.cpu().view(self._shapes[name])
        sources = self._sources(name, 0)
        unsharded = torch.empty(self._shapes[name], dtype=sources[0].dtype)
        for source in sources:
            buffer = self._receive_buffer(name, unsharded, source)
            self._world.broadcast(buffer, source=source.rank)
            _copy_into_place(unsharded, source, buffer)
        return unsharded

    def _holds_all(self, rank: int, name: str) -> bool:
        return name in self._held[rank] and self._held[rank][name][1] == self._shapes[name].numel()

    def _sources(self, name: str, receiver: int) -> list[_Source]:
        """One holder for each distinct slice: the receiver itself, or else the rank that is nearest to it."""
        sources: dict[tuple[int, Columns], _Source] = {}
        for rank in sorted(range(self._world.size), key=lambda rank: abs(rank - receiver)):
            if name in self._held[rank]:
                start, size, columns, dtype = self._held[rank][name]
                source = _Source(rank, start, size, columns and tuple(columns), getattr(torch, dtype))
                sources.setdefault((start, source.columns), source)
        return list(sources.values())

    def _receive_buffer(self, name: str, unsharded: Tensor, source: _Source) -> Tensor:
        """Where a slice is received: in place, unless it has columns. This rank's own slice is copied in at once."""
        buffer = (
            unsharded.new_empty(source.size)
            if source.columns
            else read_slice(unsharded, source.start, source.size, None)
        )
        return buffer.copy_(self._mine[name].values) if source.rank == self._world.rank else buffer


def _copy_into_place(unsharded: Tensor, source: _Source, buffer: Tensor) -> None:
    if source.columns:
        write_slice(unsharded, source.start, buffer, source.columns)
