"""Finds the modules of a model that a kernel can stand in for, and lets it do so for the length of a block."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from engines.layers import kernels
from engines.layers.torch_adapter import is_watched
from engines.models.formats import is_peft
from engines.models.overriding import overriding

Forward = Callable[..., Tensor]

_WIDTH = 8


class _Fusion(NamedTuple):
    forward: Forward
    skipped: tuple[nn.Module, ...] = ()
    """The modules within that it does not call."""


class FusedLayers:
    """No module is replaced, so names, hooks and checkpoints stay as they are. With no model, it does nothing."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.fusions = dict(_found(model)) if model is not None else {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, (forward, skipped) in self.fusions.items():
                # Tensor parallelism, or the model's owner, may have given it a `forward` of its own.
                if "forward" not in vars(module) and not any(map(is_watched, skipped)):
                    stack.enter_context(overriding(module, forward=functools.partial(forward, module)))
            yield


def _found(model: Any) -> Iterator[tuple[nn.Module, _Fusion]]:
    silus = nn.SiLU, type(ACT2FN["silu"])
    for module in model.modules():
        kind: Any = type(module)
        if not kind.__module__.startswith("transformers.models."):
            continue
        yield from ((child, _Fusion(_dropout)) for child in module.children() if type(child) is nn.Dropout and child.p)
        activation: Any = getattr(module, "act_fn", None)
        if kind.__name__.endswith("RMSNorm") and _is_spelled_like(kind, _norm):
            yield module, _Fusion(_norm)
        elif type(activation) in silus and _is_spelled_like(kind, _gated):
            yield module, _Fusion(_gated, (activation,))
    if is_peft(model):
        from engines.models.adapters import peft_adapter

        for layer in peft_adapter.wrappers(model).values():
            if parts := peft_adapter.plain_lora(layer):
                yield layer, _Fusion(functools.partial(_adapted, peft_adapter.plain_lora), parts[:3])


def _norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return kernels.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _dropout(layer: Any, values: Tensor) -> Tensor:
    is_plain = layer.training and not layer.inplace
    return kernels.dropout(values, layer.p) if is_plain else nn.Dropout.forward(layer, values)


def _gated(block: Any, hidden_states: Tensor) -> Tensor:
    return block.down_proj(kernels.swiglu(block.gate_proj(hidden_states), block.up_proj(hidden_states)))


def _adapted(parts_of: Callable[[Any], Any], layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # A callback may switch an adapter off, or merge it, between two steps.
    parts = None if args or kwargs else parts_of(layer)
    if parts is not None:
        dtypes = {inputs.dtype, parts.base.weight.dtype, parts.down.weight.dtype}
        if len(dtypes) == 1 or torch.is_autocast_enabled(inputs.device.type):
            base = parts.base
            return kernels.lora(inputs, base.weight, base.bias, parts.down.weight, parts.up.weight, parts.scale)
    return type(layer).forward(layer, inputs, *args, **kwargs)


@functools.cache
def _is_spelled_like(kind: Any, forward: Forward) -> bool:
    """Run the class's own code on a stand-in that has only what ours reads. Any other attribute rules it out."""
    if len(inspect.signature(kind.forward).parameters) != 2:
        return False
    # Large values show a clamp, and a large epsilon shows where it is added.
    hidden, *matrices = 9 * torch.randn(4, _WIDTH, _WIDTH, generator=torch.Generator().manual_seed(0), device="cpu")
    layers = {name: matrix.matmul for name, matrix in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True)}
    own = {"weight": hidden[0], "variance_epsilon": 9.0} if forward is _norm else {**layers, "act_fn": nn.SiLU()}
    try:
        theirs = kind.forward(SimpleNamespace(**own), hidden)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    ours = forward(SimpleNamespace(**own), hidden)
    return isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4)
