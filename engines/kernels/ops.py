"""Fast RMSNorm, RoPE, SwiGLU and dropout: Liger's kernels on a GPU, and fewer torch operators elsewhere."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from engines.kernels import liger_adapter, trials

_DRAWS_IN_CACHE = 2**16
_TRIAL_ROWS = 67
# From 32,768 rows on, Liger has another kernel for norms as narrow as a head.
_TRIAL_VALUES = 32768 * 256


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm. Under autocast the result keeps the dtype of `hidden`, saving a cast in each layer that reads it."""
    is_autocast = torch.is_autocast_enabled(hidden.device.type)
    dtype = hidden.dtype if is_autocast else torch.promote_types(hidden.dtype, weight.dtype)
    if not hidden.is_cuda:
        return _RmsNorm.apply(hidden, weight, epsilon).to(dtype)
    name = f"Liger's RMSNorm of {len(weight):,} features"
    if trials.passes(name, _try_rms_norm, hidden.device, hidden.dtype, weight.dtype, len(weight)):
        return liger_adapter.rms_norm(hidden, weight, epsilon).to(dtype)
    return functional.rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), epsilon)


def swiglu(gate: Tensor, values: Tensor) -> Tensor:
    """`silu(gate) * values`."""
    if gate.is_cuda and gate.dtype == values.dtype:
        features = gate.shape[-1]
        if trials.passes(f"Liger's SwiGLU of {features:,} features", _try_swiglu, gate.device, gate.dtype, features):
            return liger_adapter.swiglu(gate, values)
    return _Swiglu.apply(gate, values)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Llama's RoPE to (batch, heads, tokens, head size) states. Each table's two halves must be equal."""
    sizes = query.shape[1], key.shape[1], query.shape[3]
    if query.is_cuda and trials.passes("Liger's RoPE", _try_rope, query.device, query.dtype, cos.dtype, *sizes):
        return liger_adapter.rope(query, key, cos, sin)
    cos, sin = cos[:, None], sin[:, None, :, : sin.shape[-1] // 2]
    return _Rope.apply(query, cos, sin, 1), _Rope.apply(key, cos, sin, 1)


def dropout(values: Tensor, p: float) -> Tensor:
    """Dropout with a faster mask on a CPU, where torch draws one number at a time and takes 5% of an encoder's step."""
    if not (type(values) is Tensor and values.is_cpu and 0 < p < 1) or torch.compiler.is_compiling():
        return functional.dropout(values, p)
    return values * dropout_mask(values.shape, p, 1 / (1 - p), values.dtype)


def dropout_mask(shape: torch.Size, p: float, scale: float, dtype: torch.dtype) -> Tensor:
    """Return a CPU tensor that is 0 with probability `p`, and otherwise `scale`."""
    # Seeded from torch's generator, so that a run's seed, and a layer's recomputation, give the same mask again.
    generator, threshold = np.random.PCG64(int(torch.randint(2**62, (), device="cpu"))), np.uint32(p * 2**32)
    kept = _bits_of(scale, dtype)
    mask = np.empty(shape.numel(), kept.dtype)
    for start in range(0, len(mask), _DRAWS_IN_CACHE):
        block = mask[start : start + _DRAWS_IN_CACHE]
        draws = generator.random_raw((len(block) + 1) // 2).view(np.uint32)[: len(block)]
        np.multiply((draws >= threshold).view(np.int8), kept, out=block)
    return torch.from_numpy(mask).view(dtype).view(shape)


@functools.cache
def _bits_of(value: float, dtype: torch.dtype) -> np.signedinteger:
    """numpy has no bf16, so a mask is written as integers with the same bits."""
    integers, rounded = f"int{8 * dtype.itemsize}", torch.tensor(value, dtype=torch.float32, device="cpu").to(dtype)
    return np.dtype(integers).type(rounded.view(getattr(torch, integers)).item())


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
        grad_hidden, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        return grad_hidden.add_((gradient @ weight)[..., None] * scales, alpha=1 / len(weight)), grad_weight, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gate, values)
        return functional.silu(gate).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = ctx.saved_tensors
        grad_gate = gradient * values
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, functional.silu(gate).mul_(gradient)


class _Rope(torch.autograd.Function):
    """RoPE without a rotated copy of the states. The backward pass is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        rotated = torch.mul(states, cos, out=torch.empty_like(states))
        (first, second), (new_first, new_second) = states.chunk(2, dim=-1), rotated.chunk(2, dim=-1)
        new_first.addcmul_(second, sin, value=-direction)
        new_second.addcmul_(first, sin, value=direction)
        return rotated

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return _Rope.apply(*grad_outputs, *ctx.saved_tensors, -ctx.direction), None, None, None


def _try_rms_norm(device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, features: int) -> None:
    weight = _sample(device, weight_dtype, features)
    for rows in (_TRIAL_ROWS, _TRIAL_VALUES // features):
        trials.assert_agrees(
            lambda hidden, weight: liger_adapter.rms_norm(hidden, weight, 0.1),
            lambda hidden, weight: functional.rms_norm(hidden, (features,), weight, 0.1),
            _sample(device, dtype, 1, rows, features),
            weight,
        )


def _try_swiglu(device: torch.device, dtype: torch.dtype, features: int) -> None:
    gate, values = (_sample(device, dtype, 1, _TRIAL_ROWS, features) for _ in range(2))
    trials.assert_agrees(liger_adapter.swiglu, lambda gate, values: functional.silu(gate) * values, gate, values)


def _try_rope(
    device: torch.device, dtype: torch.dtype, table_dtype: torch.dtype, heads: int, key_heads: int, head_size: int
) -> None:
    half = head_size // 2

    def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return tuple(s * cos + torch.cat([-s[..., half:], s[..., :half]], -1) * sin for s in (query, key))

    states = (_sample(device, dtype, 2, _TRIAL_ROWS, count, head_size).transpose(1, 2) for count in (heads, key_heads))
    angles = torch.randn(1, _TRIAL_ROWS, half, device=device, dtype=table_dtype).repeat(1, 1, 2)
    trials.assert_agrees(liger_adapter.rope, reference, *states, angles.cos(), angles.sin())


def _sample(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Return random values with a mean of 1, which exposes a kernel that wrongly subtracts the mean."""
    return torch.randn(shape, device=device, dtype=dtype).add_(1).requires_grad_()
