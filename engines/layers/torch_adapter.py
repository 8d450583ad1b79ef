"""What torch does not publish of hooks and of autograd. tests/engines/test_fused_layers.py fails if it moves."""

import torch
from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def is_watched(module: nn.Module) -> bool:
    """Whether its owner would notice if it were not called. ZeRO-3, which has hooks on every module, would not."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    origins = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return "forward" in vars(module) or any(not origin.startswith("deepspeed.") for origin in origins)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def backward_fills_every_grad() -> bool:
    """Within a backward pass: false under `torch.autograd.grad`, and under `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()
