"""Linear layers, LoRA layers and embeddings that cast a weight once a step, and add its gradient in place."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from engines.kernels import accumulation


class WorkingWeights:
    """16-bit copies of the fp32 master weights, kept for a step. Autocast would make them for each micro-batch."""

    def __init__(self) -> None:
        # A tiled MLP's backward pass has short-lived parameters of its own.
        self._copies = WeakTensorKeyDictionary()
        self._spare: defaultdict[tuple[Any, ...], list[Tensor]] = defaultdict(list)

    def of(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight.dtype == dtype:
            return weight
        if not (isinstance(weight, nn.Parameter) and weight.requires_grad):
            return weight.detach().to(dtype)
        if weight not in self._copies or self._copies[weight].dtype != dtype:
            spare = self._spare[weight.shape, weight.stride(), weight.device, dtype]
            self._copies[weight] = spare.pop().copy_(weight.detach()) if spare else weight.detach().to(dtype)
        return self._copies[weight]

    def clear(self) -> None:
        """On a CPU the memory is kept for the next copies: faulting its pages in takes longer than the cast."""
        for copy in self._copies.values():
            if copy.is_cpu and not copy.is_inference():
                self._spare[copy.shape, copy.stride(), copy.device, copy.dtype].append(copy)
        self._copies.clear()


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype of a matrix multiplication with this weight, under the current autocast state."""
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
    return _FusedLora.apply(rows, down, up, scale, *copies).view(*inputs.shape[:-1], len(weight))


def embedding(ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    """An embedding lookup whose backward pass touches only the rows that were looked up."""
    return _Embedding.apply(ids.flatten(), weight, padding_id).view(*ids.shape, weight.shape[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, working: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, working)
        # Activation checkpointing would hand back a saved parameter as a plain tensor, with no `.grad`.
        ctx.weight = weight
        return functional.linear(rows, working, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (rows, working) = grad_outputs, ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative must reach the master weight.
            working = ctx.weight.to(working.dtype)
        grad_rows = gradient @ working if ctx.needs_input_grad[0] else None
        grad_bias = gradient.sum(dim=0) if ctx.needs_input_grad[3] else None
        return grad_rows, accumulation.weight_gradient(ctx.weight, gradient, rows), None, grad_bias


class _FusedLora(torch.autograd.Function):
    """The adapter's matrix multiplications are scaled and added in place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, down: Tensor, up: Tensor, scale: float, *working: Any) -> Tensor:
        weight, bias, working_down, working_up = working
        low_rank = rows @ working_down.T
        ctx.save_for_backward(rows, low_rank, weight, working_down, working_up)
        ctx.down, ctx.up, ctx.scale = down, up, scale
        return functional.linear(rows, weight, bias).addmm_(low_rank, working_up.T, alpha=scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, low_rank, weight, down, up = ctx.saved_tensors
        grad_low_rank, scale = gradient @ up, ctx.scale
        grad_rows = (gradient @ weight).addmm_(grad_low_rank, down, alpha=scale) if ctx.needs_input_grad[0] else None
        grad_down = (
            accumulation.weight_gradient(ctx.down, grad_low_rank, rows, scale) if ctx.needs_input_grad[1] else None
        )
        grad_up = accumulation.weight_gradient(ctx.up, gradient, low_rank, scale) if ctx.needs_input_grad[2] else None
        return grad_rows, grad_down, grad_up, None, None, None, None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding_id = weight, padding_id
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, Tensor | None, None]:
        (gradient,), (ids,), weight = grad_outputs, ctx.saved_tensors, ctx.weight
        if ctx.padding_id is not None:
            gradient = gradient.masked_fill((ids == ctx.padding_id)[:, None], 0)
        if not accumulation.is_due(weight):
            return None, _add_rows(torch.zeros_like(weight), ids, gradient), None
        _add_rows(accumulation.gradient_so_far(weight), ids, gradient)
        return None, None, None


def _add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Add rows with the device's operator that sums repeated ids in a fixed order, so tensor-parallel ranks agree."""
    if table.is_cuda:
        return table.index_put_((ids,), rows.to(table.dtype), accumulate=True)
    return table.index_add_(0, ids, rows.to(table.dtype))
