"""Runs a model's repeated block through `torch.compile`. All its copies, and rows of any length, share one graph."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels import dynamo_adapter, torch_adapter, trials
from engines.models import quantised, transformers_adapter
from engines.models.overriding import overriding
from engines.models.quantised_linear import QuantisedLinear
from engines.settings import Settings

logger = logging.getLogger(__name__)

# Whether to fuse such reductions depends on the number of tokens, so each side of a threshold would be compiled.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}

Substitute = Callable[[Any], Callable[..., Any] | None]
"""Given a block's hidden states: a function of the block and its arguments to run uncompiled instead, or None."""


class CompiledBlocks:
    """Compiles blocks without replacing any module, so names, hooks and checkpoints stay the same.

    With no blocks, it does nothing.
    """

    def __init__(self, blocks: list[nn.Module] | None = None) -> None:
        self._blocks = blocks or []
        self._compiled = _compile(_forward) if blocks else _forward
        self._is_announced = False

    @classmethod
    def of(cls, model: nn.Module, settings: Settings, device: torch.device) -> "CompiledBlocks":
        """Find the blocks, before a backend shards the model. If --torch_compile cannot be used, the log says why."""
        if not settings.torch_compile:
            return cls()
        blocks = list(_repeated_blocks(model))
        if settings.tensor_parallel_size > 1:
            _warn_disabled("tensor parallelism communicates inside each block")
        elif _is_quantised(model):
            _warn_disabled("a compiled block may keep its quantised weights dequantised until the backward pass")
        elif not blocks:
            _warn_disabled("the model has no repeated block, or only ones with BatchNorm")
        elif not trials.passes("torch.compile", _trial, device):
            _warn_disabled("it needs a working C++ compiler, and Triton on a GPU; `finetune doctor` checks the former")
        else:
            return cls(blocks)
        return cls()

    @contextmanager
    def applied(self, substitute: Substitute = lambda *_: None) -> Iterator[set[nn.Module]]:
        """Compile the blocks, and yield the compiled modules, whose `forward` nothing else may override."""
        blocks = [block for block in self._blocks if _is_plain(block)]
        if self._blocks and not self._is_announced:
            self._announce(blocks)
        with ExitStack() as stack:
            if blocks:
                stack.enter_context(dynamo_adapter.settings_for_blocks())
            for block in blocks:
                checkpoint = transformers_adapter.checkpoint_function(block)
                if checkpoint is not None:
                    # `_run` checkpoints around the compiled code. Within it, a graph break would end all compiling.
                    stack.enter_context(overriding(block, gradient_checkpointing=False))
                run = functools.partial(self._run, block, checkpoint, substitute)
                stack.enter_context(overriding(block, forward=run))
            yield {module for block in blocks for module in block.modules()}

    def _run(
        self,
        block: nn.Module,
        checkpoint: Callable[..., Any] | None,
        substitute: Substitute,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # The hidden states come first.
        args = (*map(dynamo_adapter.without_base, args[:1]), *args[1:])

        def call(forward: Callable[..., Any]) -> Any:
            if checkpoint is not None and block.training and torch.is_grad_enabled():
                return checkpoint(functools.partial(forward, block, **kwargs), *args)
            return forward(block, *args, **kwargs)

        if args and (uncompiled := substitute(args[0])):
            return call(uncompiled)
        if self._blocks:
            try:
                with dynamo_adapter.hiding_fp32_gradients(block.parameters()):
                    return call(self._compiled)
            except dynamo_adapter.CompilerError as error:
                cause = str(error).strip().partition("\n")[0]
                _warn_disabled(f"{type(block).__name__} failed to compile ({cause})")
                self._blocks = []
        return call(_forward)

    def _announce(self, blocks: list[nn.Module]) -> None:
        self._is_announced = True
        if blocks:
            name = type(blocks[0]).__name__
            logger.info(
                "Compiling %d of %d blocks (%s), so the first step is slow.", len(blocks), len(self._blocks), name
            )
        else:
            _warn_disabled("there are hooks inside each block, such as those by which ZeRO-3 gathers parameters")


def _warn_disabled(reason: str) -> None:
    logger.warning("--torch_compile is off, and the model runs uncompiled: %s.", reason)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, options=_INDUCTOR_OPTIONS)


def _forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that share a list with another of the same class and shapes."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    signatures = {child: _signature(child) if is_list else None for child in module.children()}
    counts = Counter(signatures.values())
    for child, signature in signatures.items():
        if signature is not None and counts[signature] > 1:
            yield child
        else:
            yield from _repeated_blocks(child)


def _signature(module: nn.Module) -> tuple[Any, ...] | None:
    """Return a block's class and shapes, or None if the module cannot be compiled as a block.

    That includes any with BatchNorm, which gets hooks in training for micro-batches of one example.
    """
    has_statistics = any(getattr(part, "running_var", None) is not None for part in module.modules())
    if has_statistics or isinstance(module, nn.ModuleList | nn.ModuleDict) or not list(module.children()):
        return None
    return type(module), tuple(parameter.shape for parameter in module.parameters())


def _is_quantised(model: nn.Module) -> bool:
    has_own_layers = any(isinstance(module, QuantisedLinear) for module in model.modules())
    return has_own_layers or any(map(quantised.is_packed, model.parameters()))


def _is_plain(block: nn.Module) -> bool:
    """Whether the block has no hooks or overrides. A reused graph would skip one block's hooks, or run them for all."""
    parts = list(block.modules())
    return not any("forward" in vars(part) for part in parts) and not any(map(torch_adapter.has_hooks, parts[1:]))


def _trial(device: torch.device) -> None:
    values = torch.randn(5, 64, device=device, generator=torch.Generator(device).manual_seed(0), requires_grad=True)
    trials.assert_agrees(_compile(_gated), _gated, values)


def _gated(values: Tensor) -> Tensor:
    return values * values.sigmoid()
