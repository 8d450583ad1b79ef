"""Finds a model's MLPs, and shows on the probe model that they treat each token alone.

In a mixture of experts, the experts are tiled and the router is not. Its loss, its statistics and any limit on an
expert's tokens therefore still see the whole micro-batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs, seeded
from engines.kernels.tiling.function import can_tile, in_tiles
from engines.models.experts import is_experts

_MLP_SUFFIXES = ("MLP", "Mlp", "FeedForward", "FFN")
_ROUTING_NAMES = ("router", "experts")
_TILE_TOKENS = 7
_TOLERANCE = 1e-4


def tokenwise_mlps(model: nn.Module, probe: Any) -> list[nn.Module]:
    """Return the model's MLPs and experts of each class whose calls on the probe model all pass the checks."""
    verdicts: dict[type, bool] = {}

    def check(mlp: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        verdicts[type(mlp)] = verdicts.get(type(mlp), True) and _is_tokenwise(mlp, args, kwargs, output)

    (ids,) = documents(probe, (LONGEST_DOCUMENT,))
    with ExitStack() as stack, seeded(), torch.no_grad():
        for mlp in _candidates(probe):
            stack.enter_context(mlp.register_forward_hook(check, with_kwargs=True))
        probe(**plain_inputs(probe, ids))
    return [mlp for mlp in _candidates(model) if verdicts.get(type(_unwrapped(mlp)))]


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that are named like an MLP and do no routing, and the fused experts."""
    for name, child in module.named_children():
        is_mlp = type(child).__name__.endswith(_MLP_SUFFIXES) and not _routes(child)
        if is_mlp or is_experts(_unwrapped(child)):
            yield child
        # Experts that are separate modules run only on the ranks that have tokens for them.
        elif name != "experts":
            yield from _candidates(child)


def _unwrapped(module: Any) -> nn.Module:
    """peft adapts fused experts by wrapping their module."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def _routes(module: nn.Module) -> bool:
    return any(is_experts(part) or name.endswith(_ROUTING_NAMES) for name, part in module.named_modules())


def _is_tokenwise(mlp: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> bool:
    if not (can_tile(args, kwargs) and isinstance(output, Tensor) and output.shape[:-1] == args[0].shape[:-1]):
        return False
    try:
        error = (in_tiles(mlp, mlp.forward, _TILE_TOKENS, args, kwargs) - output).abs().max()
        return bool(error <= _TOLERANCE * output.abs().max()) and not _mixes_tokens(mlp, args, kwargs)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False


def _mixes_tokens(mlp: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether, in training, one token's output has a gradient for any other. Otherwise that is exactly zero."""
    hidden, middle = args[0].detach().requires_grad_(), args[0].shape[:-1].numel() // 2
    try:
        with torch.enable_grad():
            row = mlp.train().forward(hidden.clone(), *args[1:], **kwargs).flatten(0, -2)[middle]
    finally:
        mlp.eval()
    (gradient,) = torch.autograd.grad(row, hidden, torch.randn_like(row))
    reached = gradient.flatten(0, -2).ne(0).any(dim=1)
    return bool(reached[:middle].any() or reached[middle + 1 :].any())
