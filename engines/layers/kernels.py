"""Faster forms of common layers. Most pass over their tensors less often, and keep less for the backward pass."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

logger = logging.getLogger(__name__)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    # torch has one kernel for this on a GPU, and spells it out on a CPU.
    if hidden.is_cuda:
        return functional.rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), epsilon)
    return _RmsNorm.apply(hidden, weight, epsilon).to(dtype)


def swiglu(gate: Tensor, values: Tensor) -> Tensor:
    """`silu(gate) * values`."""
    kernel = _ligers_swiglu(gate.device) if gate.is_cuda else None
    return (kernel or _Swiglu.apply)(gate, values)


def lora(inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A frozen linear layer plus `scale * up @ down`. All are of one dtype, or else autocast is on."""
    device, rows = inputs.device.type, inputs.reshape(-1, inputs.shape[-1])
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    tensors = (None if tensor is None else tensor.to(dtype) for tensor in (rows, weight, bias, down, up))
    return _Lora.apply(*tensors, scale).view(*inputs.shape[:-1], len(weight))


def dropout(values: Tensor, share: float) -> Tensor:
    """On a CPU, torch draws a mask a number at a time, which takes a twentieth of an encoder's step."""
    if not (type(values) is Tensor and values.is_cpu and 0 < share < 1) or torch.compiler.is_compiling():
        return functional.dropout(values, share)
    # Seeded from torch's generator, so that a run's seed, and a layer's recomputation, give the same mask again.
    generator, count = np.random.PCG64(int(torch.randint(2**62, (), device="cpu"))), values.numel()
    draws = generator.random_raw(count // 2 + 1).view(np.uint32)[:count]
    mask = (draws >= np.uint32(share * 2**32)) * np.float32(1 / (1 - share))
    return values * torch.from_numpy(mask).view(values.shape).to(values.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32).square_()
        scales = squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scales)
        return (hidden * scales).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scales = (tensor.float() for tensor in ctx.saved_tensors)
        gradient, wanted = gradient.contiguous(), (True, ctx.needs_input_grad[1], False)
        # LayerNorm's kernel, told that the mean was zero, does the same but for one term: that of the mean itself.
        to_hidden, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        return to_hidden.add_((gradient @ weight)[..., None] * scales, alpha=1 / len(weight)), to_weight, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gate, values)
        return functional.silu(gate).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = ctx.saved_tensors
        to_gate = gradient * values
        torch.ops.aten.silu_backward(to_gate, gate, grad_input=to_gate)
        return to_gate, functional.silu(gate).mul_(gradient)


class _Lora(torch.autograd.Function):
    """The adapter's products are added in place, and its scale is applied where the tensors are narrow."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = (rows @ down.T).mul_(scale)
        ctx.save_for_backward(rows, narrow, weight, down, up)
        ctx.scale = scale
        return functional.linear(rows, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, down, up = ctx.saved_tensors
        to_narrow = (gradient @ up).mul_(ctx.scale)
        to_rows = (gradient @ weight).addmm_(to_narrow, down) if ctx.needs_input_grad[0] else None
        return to_rows, None, None, to_narrow.T @ rows, gradient.T @ narrow, None


@functools.cache
def _ligers_swiglu(device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Liger's Triton kernel, if it is installed and passes a trial on this device."""
    if importlib.util.find_spec("liger_kernel") is None:
        return None
    logger.info("Liger is installed. Triton compiles its kernel now, unless it has done so before.")
    gate, values = torch.randn(2, 3, 64, device=device, generator=torch.Generator(device).manual_seed(0))
    try:
        from liger_kernel.transformers.functional import liger_swiglu

        torch.testing.assert_close(liger_swiglu(gate, values), functional.silu(gate) * values)
    except Exception as error:  # noqa: BLE001 - Triton fails in many ways where it has no compiler
        logger.warning("Liger is installed but not used: its kernel failed here (%s).", str(error).partition("\n")[0])
        return None
    return liger_swiglu
