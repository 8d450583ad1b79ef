"""Linear layers, LoRA layers and embeddings that cast a weight once a step, and add its gradient in place."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from engines.kernels import accumulation


class WorkingWeights:
    """16-bit copies of the fp32 master weights, kept for a step. Autocast would make them for each micro-batch."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}

    def of(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight.dtype == dtype:
            return weight
        if not (isinstance(weight, nn.Parameter) and weight.requires_grad):
            return weight.detach().to(dtype)
        if weight not in self._copies or self._copies[weight].dtype != dtype:
            self._copies[weight] = weight.detach().to(dtype)
        return self._copies[weight]

    def clear(self) -> None:
        self._copies.clear()


def compute_dtype(weight: Tensor) -> torch.dtype:
    """That of a matrix multiplication with this weight, here and now."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, working: WorkingWeights) -> Tensor:
    dtype = compute_dtype(weight)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    outputs = _Linear.apply(rows, weight, working.of(weight, dtype), None if bias is None else bias.to(dtype))
    return outputs.view(*inputs.shape[:-1], len(weight))


def lora(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float, working: WorkingWeights
) -> Tensor:
    """A frozen linear layer plus `scale * up @ down`. All are of one dtype, or else autocast is on."""
    dtype = compute_dtype(weight)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    copies = (None if tensor is None else working.of(tensor, dtype) for tensor in (weight, bias, down, up))
    return _Lora.apply(rows, down, up, scale, *copies).view(*inputs.shape[:-1], len(weight))


def embedding(ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    """Its backward pass touches only the rows that were looked up."""
    return _Embedding.apply(ids.flatten(), weight, padding_id).view(*ids.shape, weight.shape[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, working: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, working)
        # Activation checkpointing would hand back a saved parameter as a plain tensor, with no `.grad`.
        ctx.weight = weight
        return functional.linear(rows, working, bias)

    @staticmethod
    def backward(ctx: Any, *to_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (rows, working) = to_outputs, ctx.saved_tensors
        if torch.is_grad_enabled():
            # A gradient's gradient must reach the master weight.
            working = ctx.weight.to(working.dtype)
        to_rows = gradient @ working if ctx.needs_input_grad[0] else None
        to_bias = gradient.sum(dim=0) if ctx.needs_input_grad[3] else None
        return to_rows, accumulation.weight_gradient(ctx.weight, gradient, rows), None, to_bias


class _Lora(torch.autograd.Function):
    """The adapter's products are added in place, and scaled as they are added."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, scale: float, *working: Any) -> Tensor:
        weight, bias, working_down, working_up = working
        narrow = rows @ working_down.T
        ctx.save_for_backward(rows, narrow, weight, working_down, working_up)
        ctx.down, ctx.up, ctx.scale = down, up, scale
        return functional.linear(rows, weight, bias).addmm_(narrow, working_up.T, alpha=scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, weight, down, up = ctx.saved_tensors
        to_narrow, scale = gradient @ up, ctx.scale
        to_rows = (gradient @ weight).addmm_(to_narrow, down, alpha=scale) if ctx.needs_input_grad[0] else None
        to_down = accumulation.weight_gradient(ctx.down, to_narrow, rows, scale) if ctx.needs_input_grad[1] else None
        to_up = accumulation.weight_gradient(ctx.up, gradient, narrow, scale) if ctx.needs_input_grad[2] else None
        return to_rows, to_down, to_up, *[None] * 5


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_id = weight, padding_id
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, *to_outputs: Tensor) -> tuple[None, Tensor | None, None]:
        (gradient,), (ids,), weight = to_outputs, ctx.saved_tensors, ctx.weight
        if ctx.padding_id is not None:
            gradient = gradient.masked_fill((ids == ctx.padding_id)[:, None], 0)
        if not accumulation.is_due(weight):
            return None, _add_rows(torch.zeros_like(weight), ids, gradient), None
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        _add_rows(weight.grad, ids, gradient)
        return None, None, None


def _add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Each device has one operator that adds repeated rows in a fixed order. Tensor-parallel ranks must sum alike."""
    if table.is_cuda:
        return table.index_put_((ids,), rows.to(table.dtype), accumulate=True)
    return table.index_add_(0, ids, rows.to(table.dtype))
