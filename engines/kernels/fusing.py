"""Finds the modules of a model that a fused kernel can compute, and temporarily overrides their `forward`."""

import functools
import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from engines.kernels import accumulation, linear, ops, rotary
from engines.kernels.torch_adapter import has_callers_hooks, is_watched
from engines.models.formats import is_peft
from engines.models.overriding import overriding

Forward = Callable[..., Tensor]

_HIDDEN_SIZE = 8


class _Fusion(NamedTuple):
    forward: Forward
    skipped: tuple[nn.Module, ...] = ()
    """The submodules that `forward` does not call."""
    overwritten: tuple[nn.Module, ...] = ()
    """The submodules whose outputs the backward pass may overwrite, and which a hook must therefore not keep."""


class FusedLayers:
    """Fuses layers without replacing any module, so names, hooks and checkpoints stay the same.

    With no model, it does nothing.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        self._working = linear.WorkingWeights()
        self.fusions = dict(self._find_fusions(model)) if model is not None else {}
        self.keeps_bf16 = model is not None and self._covers_all_weights(model)
        """Whether bf16 autocast gets a bf16 residual stream, as ZeRO has. Other code may not expect one."""

    @contextmanager
    def applied(self, except_for: Container[nn.Module] = ()) -> Iterator[None]:
        """Use the fused layers within the block. The weights must not change in it."""
        with ExitStack() as stack:
            stack.callback(self._working.clear)
            for module, (forward, skipped, overwritten) in self.fusions.items():
                if module in except_for or any(map(has_callers_hooks, overwritten)):
                    continue
                # Tensor parallelism, or the model's owner, may have given it a `forward` of its own.
                if "forward" not in vars(module) and not any(map(is_watched, skipped)):
                    stack.enter_context(overriding(module, forward=functools.partial(forward, module)))
            yield

    def _find_fusions(self, model: Any) -> Iterator[tuple[nn.Module, _Fusion]]:
        modules = [module for module in model.modules() if type(module).__module__.startswith("transformers.models.")]
        with_rope = {cls: rotary.fused_forward(cls, modules) for cls in set(map(type, modules))}
        torch_layers: dict[type, Forward] = {
            nn.Linear: self._linear,
            nn.Embedding: self._embedding,
            nn.LayerNorm: self._layer_norm,
            nn.Dropout: _dropout,
        }
        silus = nn.SiLU, type(ACT2FN["silu"])
        for module in modules:
            for child in module.children():
                if type(child) in torch_layers:
                    yield child, _Fusion(torch_layers[type(child)])
            cls: Any = type(module)
            activation: Any = getattr(module, "act_fn", None)
            # T5's LayerNorm is an RMSNorm.
            if cls.__name__.endswith(("RMSNorm", "T5LayerNorm")):
                for norm in (_norm, _centred_norm):
                    if _is_equivalent(cls, norm):
                        yield module, _Fusion(norm)
            elif type(activation) in silus and _is_equivalent(cls, _gated):
                yield module, _Fusion(_gated, (activation,), (module.gate_proj, module.up_proj))
            elif cls.__name__.endswith("DenseActDense") and _is_equivalent(cls, _t5_mlp):
                yield module, _Fusion(_t5_mlp)
            elif cls.__name__.endswith("DenseGatedActDense") and _is_equivalent(cls, _gated_t5_mlp):
                if type(module.act) is type(ACT2FN["gelu_new"]):
                    yield module, _Fusion(_gated_t5_mlp, (module.act,))
            elif forward := with_rope[cls]:
                yield module, _Fusion(forward)
        if is_peft(model):
            from engines.models.adapters import peft_adapter

            for layer in peft_adapter.wrappers(model).values():
                if parts := peft_adapter.plain_lora(layer):
                    yield layer, _Fusion(functools.partial(self._adapted, peft_adapter.plain_lora), parts[:3])

    def _covers_all_weights(self, model: nn.Module) -> bool:
        covered = {*self.fusions, *(part for fusion in self.fusions.values() for part in fusion.skipped)}
        return not any(list(module.parameters(recurse=False)) for module in model.modules() if module not in covered)

    def _linear(self, layer: Any, inputs: Tensor) -> Tensor:
        if accumulation.is_possible(layer.weight) and _can_multiply(inputs, layer.weight):
            return linear.linear(inputs, layer.weight, layer.bias, self._working)
        return nn.Linear.forward(layer, inputs)

    def _embedding(self, layer: Any, ids: Tensor) -> Tensor:
        is_plain = layer.max_norm is None and not layer.scale_grad_by_freq and not layer.sparse
        # For a small table, such as that of token types, torch's dense gradient is the cheaper one.
        if is_plain and accumulation.is_possible(layer.weight) and layer.num_embeddings > ids.numel():
            rows = linear.embedding(ids, layer.weight, layer.padding_idx)
        else:
            rows = nn.Embedding.forward(layer, ids)
        return rows.bfloat16() if self.keeps_bf16 and linear.compute_dtype(rows) == torch.bfloat16 else rows

    def _layer_norm(self, layer: Any, hidden: Tensor) -> Tensor:
        if not (
            self.keeps_bf16 and hidden.is_cuda and hidden.dtype == torch.bfloat16 and torch.is_autocast_enabled("cuda")
        ):
            return nn.LayerNorm.forward(layer, hidden)
        # On a GPU, autocast would take the residual stream back to fp32. The kernel itself sums in fp32 either way.
        weight, bias = (None if tensor is None else tensor.bfloat16() for tensor in (layer.weight, layer.bias))
        with torch.autocast("cuda", enabled=False):
            return functional.layer_norm(hidden, layer.normalized_shape, weight, bias, layer.eps)

    def _adapted(self, parts_of: Callable[[Any], Any], layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A callback may switch an adapter off, or merge it, between two steps.
        parts = None if args or kwargs else parts_of(layer)
        if parts is None or not _can_multiply(inputs, parts.base.weight, parts.down.weight):
            return type(layer).forward(layer, inputs, *args, **kwargs)
        weights = parts.base.weight, parts.base.bias, parts.down.weight, parts.up.weight
        return linear.lora(inputs, *weights, parts.scale, self._working)


def _can_multiply(inputs: Tensor, *weights: Tensor) -> bool:
    return torch.is_autocast_enabled(inputs.device.type) or all(weight.dtype == inputs.dtype for weight in weights)


def _norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return ops.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _centred_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    """The RMSNorm of Gemma and Qwen3.5, whose weight is centred on zero."""
    return ops.rms_norm(hidden_states, 1 + norm.weight.float(), norm.eps).to(hidden_states.dtype)


def _dropout(layer: Any, values: Tensor) -> Tensor:
    is_plain = layer.training and not layer.inplace
    return ops.dropout(values, layer.p) if is_plain else nn.Dropout.forward(layer, values)


def _gated(block: Any, hidden_states: Tensor) -> Tensor:
    return block.down_proj(ops.swiglu(block.gate_proj(hidden_states), block.up_proj(hidden_states)))


def _t5_mlp(block: Any, hidden_states: Tensor) -> Tensor:
    """T5's own casts its widest states to the fp32 of the next weight, from which autocast casts them back."""
    return block.wo(block.dropout(block.act(block.wi(hidden_states))))


def _gated_t5_mlp(block: Any, hidden_states: Tensor) -> Tensor:
    """The MLP of T5 1.1, Flan-T5 and mT5, whose own GELU is eight operators."""
    gate = functional.gelu(block.wi_0(hidden_states), approximate="tanh")
    return block.wo(block.dropout(gate * block.wi_1(hidden_states)))


@functools.cache
def _is_equivalent(cls: Any, forward: Forward) -> bool:
    """Whether the class's own `forward` gives the same result as ours.

    It runs on a stub with only the attributes that ours reads, so a class that needs any other is ruled out.
    """
    if len(inspect.signature(cls.forward).parameters) != 2:
        return False
    # Large values show a clamp, and a large epsilon shows where it is added.
    hidden, *matrices = 9 * torch.randn(
        4, _HIDDEN_SIZE, _HIDDEN_SIZE, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    layers = {name: matrix.matmul for name, matrix in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True)}
    first, second, last = (functools.partial(torch.matmul, matrix) for matrix in matrices)
    vars(last).update(weight=hidden)
    t5_layers = {"wo": last, "dropout": torch.neg}
    attributes: dict[Forward, dict[str, Any]] = {
        _norm: {"weight": hidden[0], "variance_epsilon": 9.0},
        _centred_norm: {"weight": hidden[0], "eps": 9.0},
        _gated: {**layers, "act_fn": nn.SiLU()},
        _t5_mlp: {**t5_layers, "wi": first, "act": nn.ReLU()},
        _gated_t5_mlp: {**t5_layers, "wi_0": first, "wi_1": second, "act": ACT2FN["gelu_new"]},
    }
    stub = SimpleNamespace(**attributes[forward])
    vars(stub).update({name: MethodType(f, stub) for name, f in vars(cls).items() if type(f) is FunctionType})
    try:
        theirs = cls.forward(stub, hidden)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    ours = forward(stub, hidden)
    return isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4)
