"""Rewires a stock model for tensor parallelism, with AutoTP's layers: two sums over the ranks a layer, each way."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engines.backends import deepspeed_adapter
from engines.grid import Grid
from engines.layers import kernels
from engines.models.families import Anatomy
from engines.models.overriding import overriding
from engines.reporting.timeline import Timeline
from engines.seeds import seed_all


class Sharder:
    """Collective. Closing `undo` puts the model's own modules back; its parameters stay cut."""

    def __init__(self, grid: Grid, timeline: Timeline, undo: ExitStack) -> None:
        deepspeed_adapter.join(grid.world)
        self._grid, self._timeline, self._undo, self._group = grid, timeline, undo, grid.across_shards()

    def shard(self, anatomy: Anatomy) -> None:
        names = anatomy.family.sharding
        assert names is not None
        for layer in anatomy.layers:
            for name in names.by_outputs:
                self._replace(layer, name, 0)
            for name in names.by_inputs:
                sharded = self._replace(layer, name, 1)
                self._override(sharded, partial(self._leaving, sharded))
            heads, columns = layer.get_submodule(names.heads), layer.get_submodule(names.columns)
            self._override(heads, partial(self._entering, partial(self._with_own_dropout, heads, heads.forward)))
            # A hook leaves the block's `forward` free to be fused.
            self._undo.enter_context(columns.register_forward_pre_hook(self._entering_columns))
            for norm in map(layer.get_submodule, names.head_norms):
                self._override(norm, partial(self._norm_of_heads, norm))

    def _replace(self, layer: nn.Module, name: str, dimension: int) -> nn.Module:
        whole = layer.get_submodule(name)
        self._undo.callback(layer.set_submodule, name, whole)
        for parameter in whole.parameters():
            # AutoTP hangs methods of its own on them.
            self._undo.callback(lambda parameter: vars(parameter).clear(), parameter)
        layer.set_submodule(name, sharded := deepspeed_adapter.sharded_layer(whole, dimension, self._group))
        return sharded

    def _override(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._undo.enter_context(overriding(module, forward=forward))

    def _entering(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(self._summing_gradient(hidden_states), *args, **kwargs)

    def _entering_columns(self, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._summing_gradient(arguments[0]), *arguments[1:]

    def _leaving(self, layer: Any, inputs: Tensor) -> Tensor:
        own = nn.functional.linear(inputs, layer.weight)
        with self._timeline.span("send", "add up the shards' outputs"):
            total = deepspeed_adapter.summed(own, self._group)
        return total if layer.bias is None else total + layer.bias

    def _summing_gradient(self, tensor: Tensor) -> Tensor:
        tensor = deepspeed_adapter.summing_gradient(tensor, self._group)
        if self._timeline.events is not None and tensor.grad_fn is not None:
            span, name = ExitStack(), "add up the shards' gradients"
            tensor.grad_fn.register_prehook(lambda _: span.enter_context(self._timeline.span("send", name)))
            tensor.grad_fn.register_hook(lambda *_: span.close())
        return tensor

    def _with_own_dropout(self, heads: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A replica's ranks draw the same random numbers, but their heads must not all drop the same places."""
        if not heads.training:
            return forward(*args, **kwargs)
        seed, device = int(torch.randint(2**62, (), device="cpu")), self._grid.world.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_all(device, seed, self._grid.shard)
            return forward(*args, **kwargs)

    def _norm_of_heads(self, norm: Any, hidden: Tensor) -> Tensor:
        """All heads share its weight, so each shard has only a part of the weight's gradient."""
        return kernels.rms_norm(hidden, self._summing_gradient(norm.weight), norm.variance_epsilon)
