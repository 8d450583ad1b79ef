"""Trials: each runs a kernel on sample inputs before a run relies on it, since not every device and version has it."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Kernel = Callable[..., Tensor | tuple[Tensor, ...]]

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
"""The largest relative error, by norm. That of fp32 leaves room for TF32."""


def passes(name: str, trial: Callable[..., None], device: torch.device, *arguments: Hashable) -> bool:
    """Whether `trial(device, *arguments)` raises nothing. It runs once in a process, and the result is logged.

    `name` completes "Using ...", as "Liger's RMSNorm" does.
    """
    return _passes(name, trial, device, arguments)


def assert_agrees(kernel: Kernel, reference: Kernel, *inputs: Tensor) -> None:
    """Compare the outputs, and the gradients of the inputs that require one, with those of `reference` in fp32."""
    ours = _forward_and_backward(kernel, inputs)
    theirs = _forward_and_backward(reference, [t.float() if t.is_floating_point() else t for t in inputs])
    tolerance = max(_TOLERANCES.get(tensor.dtype, 0) for tensor in inputs)
    for actual, expected in zip(ours, theirs, strict=True):
        if actual.shape != expected.shape:
            raise AssertionError(f"it gives the shape {tuple(actual.shape)} for {tuple(expected.shape)}")
        error = float((actual.float() - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise AssertionError(f"it is off by {error:.1%}")


@functools.cache
def _passes(name: str, trial: Callable[..., None], device: torch.device, arguments: tuple[Hashable, ...]) -> bool:
    try:
        # A trial may run inside a forward pass, whose random numbers, autocast and recomputation are not its own.
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            trial(device, *arguments)
    except Exception as error:  # noqa: BLE001 - Triton alone fails in many ways where it has no compiler
        cause = str(error).strip().partition("\n")[0]
        logger.warning("Not using %s, which failed its trial here (%s: %s).", name, type(error).__name__, cause)
        return False
    logger.info("Using %s.", name)
    return True


def _forward_and_backward(function: Kernel, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    # Kernels may overwrite their inputs.
    result = function(*(leaf.clone() for leaf in leaves))
    outputs = result if isinstance(result, tuple) else (result,)
    kept = [output.detach().clone() for output in outputs]
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    if not trained:
        return kept
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    gradients = [torch.randn(o.shape, device=o.device, generator=generator).to(o.dtype) for o in outputs]
    return [*kept, *torch.autograd.grad(outputs, trained, gradients)]
