"""Puts tensors together from the pieces that the ranks hold."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engines.backends.base import Backend


class Gatherer:
    """Collective: make it, and call its methods, on all ranks alike."""

    def __init__(self, backend: Backend, names: Sequence[str]) -> None:
        self._world = backend.world
        self._shapes = backend.shapes
        self._mine = {name: piece for name in names if (piece := backend.piece(name))}
        self._held = self._world.gather(
            {name: [piece.start, len(piece.values), str(piece.values.dtype)] for name, piece in self._mine.items()}
        )

    def to_each(self, wanted: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """`wanted[r]` names what rank r gets, whole and on the host. Do not write to it: it may be the model's own."""
        mine, sends, receives = {}, [], []
        for receiver, names in enumerate(wanted):
            for name in names:
                if self._has_whole(receiver, name):
                    if receiver == self._world.rank:
                        mine[name] = self._mine[name].values.cpu().view(self._shapes[name])
                elif receiver == self._world.rank:
                    mine[name], parts = self._assembly(name)
                    receives += [(rank, part) for rank, part in parts if rank != receiver]
                elif name in self._mine:
                    sends.append((receiver, self._mine[name].values))
        self._world.exchange(sends, receives)
        return mine

    def to_all(self, name: str) -> Tensor:
        if all(self._has_whole(rank, name) for rank in range(self._world.size)):
            return self._mine[name].values.cpu().view(self._shapes[name])
        whole, parts = self._assembly(name)
        for rank, part in parts:
            self._world.broadcast(part, source=rank)
        return whole

    def _has_whole(self, rank: int, name: str) -> bool:
        return name in self._held[rank] and self._held[rank][name][1] == self._shapes[name].numel()

    def _assembly(self, name: str) -> tuple[Tensor, list[tuple[int, Tensor]]]:
        """An empty tensor with this rank's piece in place, and the view that each holder has to fill."""
        holders = list(self._holders(name))
        whole = torch.empty(self._shapes[name], dtype=getattr(torch, holders[0][3].removeprefix("torch.")))
        parts = [(rank, whole.view(-1)[start : start + size]) for rank, start, size, _ in holders]
        for rank, part in parts:
            if rank == self._world.rank:
                part.copy_(self._mine[name].values)
        return whole, parts

    def _holders(self, name: str) -> Iterator[tuple[int, int, int, str]]:
        for rank, held in enumerate(self._held):
            if name in held:
                start, size, dtype = held[name]
                yield rank, start, size, dtype
