"""The tensor-parallel backend: each rank of a replica holds some of every layer's heads and feed-forward columns."""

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

Slice = TypeVar("Slice", LocalSlice, ParamRange)


@dataclass(frozen=True)
class _Shard:
    """This rank's part of a tensor of this `shape`: `first:end` along one dimension."""

    shape: torch.Size
    dimension: int
    first: int
    end: int

    def of(self, unsharded: Tensor) -> Tensor:
        return unsharded.narrow(self.dimension, self.first, self.end - self.first)

    def in_unsharded(self, values: Slice) -> Slice:
        """Translate a slice of this shard into the same slice of the unsharded tensor."""
        if self.dimension == 0:
            return replace(values, start=values.start + self.first * self.shape[1:].numel())
        return replace(values, columns=(self.first, self.end))


class TensorParallelBackend(Backend):
    """Shards the model by its plan, and has DDP or ZeRO train this rank's shards as if they were a complete model.

    That inner backend knows each tensor by its shard's shape. This one translates to the unsharded shapes, so that
    checkpoints do not depend on the layout.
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

    def flat_params(self) -> list[FlatParam]:
        return [
            FlatParam(
                flat_param.parameter,
                [self._in_unsharded(param_range.name, param_range) for param_range in flat_param.ranges],
            )
            for flat_param in self._inner.flat_params()
        ]

    @property
    def rank_name(self) -> str:
        return f"{super().rank_name}, shard {self.mesh.tp_rank}"

    def local_slice(self, name: str) -> LocalSlice | None:
        local = self._inner.local_slice(name)
        return None if local is None else self._in_unsharded(name, local)

    def close(self) -> None:
        self._undo.close()

    def _assign(self, name: str, tensor: Tensor) -> None:
        self._inner.load([(name, self._shards[name].of(tensor) if name in self._shards else tensor)])

    def _in_unsharded(self, name: str, values: Slice) -> Slice:
        return self._shards[name].in_unsharded(values) if name in self._shards else values

    def _find_shards(self) -> Iterable[tuple[str, _Shard]]:
        for name, parameter in self.parameters.items():
            for dimension, (size, unsharded) in enumerate(zip(parameter.shape, self.shapes[name], strict=True)):
                if size != unsharded:
                    first = size * self.mesh.tp_rank
                    yield name, _Shard(self.shapes[name], dimension, first, first + size)
