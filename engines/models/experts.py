"""Mixture-of-experts layers as transformers fuses them: one module, with a 3D weight for each projection."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from engines.models.overriding import overriding

MakeWeights = Callable[[torch.dtype], Mapping[str, Tensor]]


def is_experts(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__.startswith("transformers.models.") and cls.__name__.endswith("Experts")


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the fused experts' 3D weights, by name."""
    return {
        f"{name}.{key}": parameter
        for name, module in model.named_modules()
        if is_experts(module)
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }


def make_weights_on_use(module: nn.Module, experts: nn.Module, make_weights: MakeWeights) -> None:
    """Make `module`, which is `experts` or wraps it, compute the experts' weights anew for each call.

    Autograd would keep those weights for every layer until the backward pass, so the call is recomputed there instead.
    """
    # transformers sets this when whole layers are recomputed, and a second recomputation would gain nothing.
    vars(module).update(
        gradient_checkpointing=False, forward=functools.partial(_forward, module, experts, make_weights)
    )


def _forward(module: nn.Module, experts: nn.Module, make_weights: MakeWeights, /, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and not (module.gradient_checkpointing and module.training):
        return checkpoint(_run, experts, make_weights, *args, use_reentrant=False, **kwargs)
    return _run(experts, make_weights, *args, **kwargs)


def _run(experts: nn.Module, make_weights: MakeWeights, /, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    with overriding(experts, **make_weights(dtype)):
        return type(experts).forward(experts, *args, **kwargs)
