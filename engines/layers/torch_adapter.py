"""A module's hooks, which torch does not publish. tests/engines/test_fused_layers.py fails if they move."""

from torch import nn


def is_watched(module: nn.Module) -> bool:
    """Whether its owner would notice if it were not called. ZeRO-3, which has hooks on every module, would not."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    origins = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return "forward" in vars(module) or any(not origin.startswith("deepspeed.") for origin in origins)
