"""Tensor parallelism: each rank of a replica holds some of every layer's heads and feed-forward columns."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from engines.backends import deepspeed_adapter
from engines.backends.base import Backend
from engines.backends.pieces import SHARDED, Piece, Span, Unit
from engines.backends.step import Scored, Step
from engines.batching.feed import MicroBatch
from engines.grid import Grid
from engines.models.families import Anatomy
from engines.models.overriding import overriding
from engines.models.source import Blueprint
from engines.seeds import seed_all

Run = TypeVar("Run", Piece, Span)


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


class TensorParallel(Backend):
    """Shards the model with AutoTP's layers, and has DDP or ZeRO train what is left as if it were a whole model.

    That inner backend knows each tensor by its shard's shape. This one translates, so that checkpoints do not.
    """

    def __init__(self, blueprint: Blueprint, anatomy: Anatomy, grid: Grid, make_inner: Callable[[], Backend]) -> None:
        super().__init__(blueprint, grid)
        with ExitStack() as undo:
            _shard_layers(anatomy, grid, undo)
            self._shards = dict(self._find_shards())
            self._inner = make_inner()
            undo.callback(self._inner.close)
            self._undo = undo.pop_all()
        for name in self._shards:
            setattr(self.parameters[name], SHARDED, True)
        self.timeline = self._inner.timeline
        if hasattr(self._inner, "optimizer"):
            self.optimizer = self._inner.optimizer

    def accumulate(self, step: Step) -> list[Scored]:
        scored = self._inner.accumulate(step)
        return scored if self.grid.speaks_for_replica else []

    def update(self, divisor: float) -> float:
        return self._inner.update(divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        scored = self._inner.infer(micro_batches)
        return scored if self.grid.speaks_for_replica else []

    def units(self) -> list[Unit]:
        return [
            Unit(unit.parameter, [self._in_whole(span.name, span) for span in unit.spans])
            for unit in self._inner.units()
        ]

    def piece(self, name: str) -> Piece | None:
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
                    yield (
                        name,
                        _Shard(self.shapes[name], dimension, size * self.grid.shard, size * (self.grid.shard + 1)),
                    )


def _shard_layers(anatomy: Anatomy, grid: Grid, undo: ExitStack) -> None:
    sharding = anatomy.family.sharding
    assert sharding is not None
    deepspeed_adapter.join(grid.world)
    group = grid.across_shards()
    for layer in anatomy.layers:
        for dimension, names in enumerate((sharding.by_outputs, sharding.by_inputs)):
            for name in names:
                whole = layer.get_submodule(name)
                undo.callback(layer.set_submodule, name, whole)
                for parameter in whole.parameters():
                    # AutoTP hangs methods of its own on them.
                    undo.callback(lambda parameter: vars(parameter).clear(), parameter)
                layer.set_submodule(name, deepspeed_adapter.sharded_layer(whole, dimension, group))
        heads = layer.get_submodule(sharding.heads)
        undo.enter_context(overriding(heads, forward=functools.partial(_with_own_dropout, heads, heads.forward, grid)))
    head_norms = {layer.get_submodule(name) for layer in anatomy.layers for name in sharding.head_norms}
    for norm in anatomy.model.modules():
        # torch's LayerNorm is one kernel already, where transformers spells an RMSNorm out in six.
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            forward = functools.partial(_fused_rms_norm, norm, group if norm in head_norms else None)
            undo.enter_context(overriding(norm, forward=forward))


def _with_own_dropout(heads: nn.Module, forward: Callable[..., Any], grid: Grid, *args: Any, **kwargs: Any) -> Any:
    """A replica's ranks draw the same random numbers, but their heads must not all drop the same places."""
    if not heads.training:
        return forward(*args, **kwargs)
    seed, device = int(torch.randint(2**62, (), device="cpu")), grid.world.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_all(device, seed, grid.shard)
        return forward(*args, **kwargs)


def _fused_rms_norm(norm: Any, group: Any, hidden: Tensor) -> Tensor:
    weight = norm.weight if group is None else deepspeed_adapter.summing_gradient(norm.weight, group)
    return nn.functional.rms_norm(hidden, weight.shape, weight.to(hidden.dtype), norm.variance_epsilon)
