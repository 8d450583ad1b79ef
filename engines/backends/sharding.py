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
            self._override(columns, partial(self._entering, columns.forward))
        head_norms = {layer.get_submodule(name) for layer in anatomy.layers for name in names.head_norms}
        for norm in anatomy.model.modules():
            # torch's LayerNorm is one kernel already, where transformers spells an RMSNorm out in six.
            if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
                self._override(norm, partial(self._fused_rms_norm, norm, norm in head_norms))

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

    def _fused_rms_norm(self, norm: Any, is_of_heads: bool, hidden: Tensor) -> Tensor:
        weight = self._summing_gradient(norm.weight) if is_of_heads else norm.weight
        return kernels.rms_norm(hidden, weight, norm.variance_epsilon)
