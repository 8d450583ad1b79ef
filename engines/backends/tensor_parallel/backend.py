"""Tensor parallelism: each rank of a replica holds some of every layer's heads and feed-forward columns."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from engines.backends.base import Backend, Scored, Step
from engines.backends.slices import SHARDED, FlatParam, LocalSlice, ParamRange
from engines.backends.tensor_parallel.plan import TensorPlan
from engines.backends.tensor_parallel.sharding import RankGroup, Sharder
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.models.source import ModelHandle

Run = TypeVar("Run", LocalSlice, ParamRange)


@dataclass(frozen=True)
class _Shard:
    """This rank's part of a tensor of this `shape`: `first:end` along one dimension."""

    shape: torch.Size
    dimension: int
    first: int
    end: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dimension, self.first, self.end - self.first)

    def in_whole(self, run: Run) -> Run:
        """A run of this part's values, as one of the whole tensor's."""
        if self.dimension == 0:
            return replace(run, start=run.start + self.first * self.shape[1:].numel())
        return replace(run, columns=(self.first, self.end))


class TensorParallelBackend(Backend):
    """Shards the model by its plan, and has DDP or ZeRO train what is left as if it were a whole model.

    That inner backend knows each tensor by its shard's shape. This one translates, so that checkpoints do not.
    """

    def __init__(self, handle: ModelHandle, plan: TensorPlan, mesh: Mesh, make_inner: Callable[[], Backend]) -> None:
        super().__init__(handle, mesh)
        with ExitStack() as undo:
            Sharder(RankGroup(mesh, self.timeline), undo).shard(plan)
            self._shards = dict(self._find_shards())
            self._inner = make_inner()
            undo.callback(self._inner.close)
            self._undo = undo.pop_all()
        for name in self._shards:
            setattr(self.parameters[name], SHARDED, True)
            self._undo.callback(vars(self.parameters[name]).pop, SHARDED, None)
        self._inner.timeline = self.timeline
        if hasattr(self._inner, "optimizer"):
            self.optimizer = self._inner.optimizer

    def accumulate(self, step: Step) -> list[Scored]:
        scored = self._inner.accumulate(step)
        return scored if self.mesh.reports_loss else []

    def update(self, divisor: float) -> float:
        return self._inner.update(divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        scored = self._inner.infer(micro_batches)
        return scored if self.mesh.reports_loss else []

    def units(self) -> list[FlatParam]:
        return [
            FlatParam(unit.parameter, [self._in_whole(span.name, span) for span in unit.spans])
            for unit in self._inner.units()
        ]

    def piece(self, name: str) -> LocalSlice | None:
        piece = self._inner.piece(name)
        return piece and self._in_whole(name, piece)

    def close(self) -> None:
        self._undo.close()

    def _assign(self, name: str, tensor: Tensor) -> None:
        self._inner.load([(name, self._shards[name].of(tensor) if name in self._shards else tensor)])

    def _in_whole(self, name: str, run: Run) -> Run:
        return self._shards[name].in_whole(run) if name in self._shards else run

    def _find_shards(self) -> Iterable[tuple[str, _Shard]]:
        for name, parameter in self.parameters.items():
            for dimension, (size, whole) in enumerate(zip(parameter.shape, self.shapes[name], strict=True)):
                if size != whole:
                    first = size * self.mesh.tp_rank
                    yield name, _Shard(self.shapes[name], dimension, first, first + size)
