"""Tells an optimizer what a backend has made of its parameters, where that matters to it."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from engines.backends.base import Backend
from engines.backends.slices import FlatParam, ParamRange
from engines.distributed.world import peers_alive
from engines.optim import paging
from engines.optim.adafactor import Box, ShardedAdafactor, Stack, Weight


def bind_optimizer(backend: Backend) -> None:
    """Collective. Call it once, before the backend's optimizer steps or loads its state."""
    optimizer = backend.optimizer
    if isinstance(optimizer, ShardedAdafactor):
        optimizer.bind(_adafactor_weights(backend), partial(_all_reduce, backend.world.device))
    if all(flat_param.parameter.is_cpu for flat_param in backend.flat_params()):
        paging.turn_off(optimizer)


def stateful_params(backend: Backend) -> list[FlatParam]:
    """The keys of `optimizer.state`, and what their state is a slice of. Adafactor's is that of a weight's factors."""
    if not isinstance(backend.optimizer, ShardedAdafactor):
        return backend.flat_params()
    return [
        FlatParam(weight.factors, [ParamRange(weight.name, 0, len(weight.factors), 0)])
        for weights in backend.optimizer.weights.values()
        for weight in weights
    ]


def _adafactor_weights(backend: Backend) -> dict[Tensor, list[Weight]]:
    """Where weights are sharded, the ranks have equally many tensors, and those at one index share the same weights."""
    flat_params, rank = backend.flat_params(), backend.world.rank
    held = backend.world.gather(
        {
            each.name: [index, each.start, each.size, each.columns]
            for index, flat_param in enumerate(flat_params)
            for each in flat_param.ranges
        }
    )
    own = {each.name: each for flat_param in flat_params for each in flat_param.ranges}
    weights: dict[Tensor, list[Weight]] = {flat_param.parameter: [] for flat_param in flat_params}
    for name in sorted({name for theirs in held for name in theirs}):
        places = [theirs.get(name) for theirs in held]
        index, _, size, _ = held[rank].get(name) or next(filter(None, places))
        is_sharded = size < backend.shapes[name].numel()
        if name not in own and not is_sharded:
            continue
        tensor, stack = flat_params[index].parameter, Stack.of(backend.shapes[name])
        boxes = list(_boxes(own[name], stack)) if name in own else []
        is_counted = not is_sharded or places.index(places[rank]) == rank
        factors = tensor.new_zeros(stack.factor_count)
        weights[tensor].append(Weight(name, stack, tensor, boxes, factors, is_sharded, is_counted))
    return weights


def _boxes(values: ParamRange, stack: Stack) -> Iterator[Box]:
    """Cover consecutive values with at most five boxes: the rest of a row, of a matrix, whole matrices, and back."""
    first_column, end_column = values.columns or (0, stack.columns)
    shape = stack.matrices, stack.rows, end_column - first_column
    strides = [math.prod(shape[dimension + 1 :]) for dimension in range(3)]
    done = 0
    while done < values.size:
        position, left = values.start + done, values.size - done
        starts = [position // stride % size for stride, size in zip(strides, shape, strict=True)]
        along = next(index for index, stride in enumerate(strides) if position % stride == 0 and stride <= left)
        count = min(left // strides[along], shape[along] - starts[along])
        sizes = [*[1] * along, count, *shape[along + 1 :]]
        starts[2] += first_column
        yield Box(values.offset + done, *(slice(at, at + size) for at, size in zip(starts, sizes, strict=True)))
        done += count * strides[along]


def _all_reduce(device: torch.device, terms: Tensor) -> Tensor:
    """With offload the terms are on the host, where NCCL cannot sum them."""
    total = terms.to(device)
    with peers_alive():
        dist.all_reduce(total)
    return total.to(terms.device)
