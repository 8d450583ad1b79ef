"""The private parts of torch's hooks and autograd. The tests of fused layers fail if they change."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, _global_optimizer_pre_hooks

from engines.models.overriding import overriding


def has_hooks(module: nn.Module) -> bool:
    return bool(_hooks(module))


def has_callers_hooks(module: nn.Module) -> bool:
    """Whether the module has hooks other than those that ZeRO-3 puts on every module."""
    return any(_package_of(hook) != "deepspeed" for hook in _hooks(module))


def needs_whole_calls(module: nn.Module) -> bool:
    """Whether the module has a hook that may count on one call, and one backward pass, for each micro-batch."""
    is_foreign = any(_package_of(hook) not in ("deepspeed", "engines") for hook in _hooks(module))
    return is_foreign or bool(module._backward_hooks or module._backward_pre_hooks)


def without_zero3_hooks(module: nn.Module) -> AbstractContextManager[None]:
    tables = {name: getattr(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")}
    others = {
        name: type(table)((key, hook) for key, hook in table.items() if _package_of(hook) != "deepspeed")
        for name, table in tables.items()
    }
    return overriding(module, **others)


@contextmanager
def replacing_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> Iterator[None]:
    """Unlike `setattr`, this runs no registration hooks."""
    own, module._parameters[name] = module._parameters[name], parameter
    try:
        yield
    finally:
        module._parameters[name] = own


def is_watched(module: nn.Module) -> bool:
    """Whether the caller has hooked or overridden the module, and would notice if it were not called."""
    return "forward" in vars(module) or has_callers_hooks(module)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def backward_fills_every_grad() -> bool:
    """Whether this is a plain `backward()`, and neither `torch.autograd.grad` nor `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def _hooks(module: nn.Module) -> list[Any]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def _package_of(hook: Any) -> str:
    return (getattr(hook, "__module__", None) or "").partition(".")[0]
