"""Checks a tensor-parallel plan on a probe model, with a thread in the place of each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from engines.backends.partition_trials import (
    compare,
    is_large,
    reference_pass,
    trainable_probe,
    trial,
)
from engines.backends.tensor_parallel.plan import SHARDED_DIMENSION, Style, TensorPlan
from engines.backends.tensor_parallel.sharding import Sharder, ShardGroup
from engines.kernels.probe import seeded

_FACTOR_RANK = 16
_TIMEOUT_SECONDS = 120


def try_tensor_parallelism(model: Any, shards: int) -> None:
    """Raises `CannotPartition` if sharding changes the results.

    It uses the fewest threads that divide `shards`, since each needs a probe model of its own.
    """
    groups = _ThreadGroup.of_size(next(size for size in range(2, shards + 1) if shards % size == 0))
    with trial():
        expected = reference_pass(_shardable_probe(model))
        probes = [_shardable_probe(model) for _ in groups]
        with ThreadPoolExecutor(len(groups)) as threads:
            futures = [threads.submit(_sharded_pass, *each) for each in zip(probes, groups, strict=True)]
        # A thread that fails breaks the others' barrier, and its own error is the cause.
        for each in futures:
            if not isinstance(each.exception(), threading.BrokenBarrierError):
                each.result()
        for group, each in zip(groups, futures, strict=True):
            results = each.result()
            compare(results, {name: _matching_part(expected[name], results[name], group) for name in expected})


def _shardable_probe(model: Any) -> Any:
    """Each large matrix of the plan is replaced by a small one that trains, and is sharded as it would be."""
    probe = trainable_probe(model)
    plan = TensorPlan(probe)
    with seeded():
        for member, style in plan.styles.items():
            is_linear = style in SHARDED_DIMENSION or style is Style.SINGLE_HEAD
            if is_linear and is_large(member.module.weight):
                _factorise(member.module, SHARDED_DIMENSION.get(style, 0))
    return probe


def _factorise(layer: Any, sharded_dimension: int) -> None:
    """Replace a Linear by a low-rank product. Its weight is the factor that has the sharded dimension."""
    del layer.gain, layer.forward
    outputs, inputs = layer.weight.shape
    down, up = torch.randn(_FACTOR_RANK, inputs) / inputs**0.5, torch.randn(outputs, _FACTOR_RANK) / _FACTOR_RANK**0.5
    if sharded_dimension == 0:
        layer.weight = nn.Parameter(up)
        layer.register_forward_pre_hook(lambda _, arguments: arguments[0] @ down.T)
        return
    layer.weight = nn.Parameter(down)
    layer.register_forward_hook(lambda _, __, output: output @ up.T)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.randn(_FACTOR_RANK))


def _sharded_pass(probe: nn.Module, group: "_ThreadGroup") -> dict[str, Tensor]:
    try:
        with ExitStack() as undo:
            Sharder(group, undo).shard(TensorPlan(probe))
            return reference_pass(probe)
    except Exception:
        group.barrier.abort()
        raise


def _matching_part(complete: Tensor, result: Tensor, group: ShardGroup) -> Tensor:
    for dimension, (size, own) in enumerate(zip(complete.shape, result.shape, strict=True)):
        if size != own:
            return group.own_part(complete, dimension)
    return complete


class _ThreadGroup(ShardGroup):
    def __init__(self, rank: int, barrier: threading.Barrier, posted: list[Tensor]) -> None:
        self.rank, self.size, self.barrier, self._posted = rank, barrier.parties, barrier, posted

    @classmethod
    def of_size(cls, size: int) -> list["_ThreadGroup"]:
        barrier, posted = threading.Barrier(size, timeout=_TIMEOUT_SECONDS), [torch.empty(0)] * size
        return [cls(rank, barrier, posted) for rank in range(size)]

    def all_reduce(self, tensor: Tensor, what: str) -> Tensor:
        return tensor.copy_(torch.stack(self._gather(tensor)).sum(dim=0))

    def all_gather(self, tensor: Tensor, what: str) -> Tensor:
        return torch.cat(self._gather(tensor), dim=-1)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        self._posted[self.rank] = tensor.clone()
        self.barrier.wait()
        tensors = list(self._posted)
        self.barrier.wait()
        return tensors
