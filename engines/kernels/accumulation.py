"""Gradient accumulation fusion: a backward pass adds a weight's gradient straight into its fp32 `.grad`.

Autograd would write each micro-batch's gradient to a tensor of its own, cast it, and then add it to the sum so far.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from engines.kernels import torch_adapter, trials

# On a CPU, a result of this many values is still in the cache when it is added.
_BLOCK_VALUES = 2**20

_spare = WeakTensorKeyDictionary()
"""For each weight whose gradient is allocated here: the memory of its last one, or None."""


def empty_gradient(weight: Tensor) -> Tensor:
    """Return uninitialised fp32 memory for the weight's gradient."""
    memory, _spare[weight] = _spare.get(weight), None
    return weight.new_empty(weight.shape, dtype=torch.float32) if memory is None else memory


def gradient_so_far(weight: Tensor) -> Tensor:
    """Return the weight's `.grad`, which starts at zero, for a backward pass that `is_due` to add to."""
    if weight.grad is None:
        weight.grad = empty_gradient(weight).zero_()
    return weight.grad


def recycle_gradients(weights: Iterable[Tensor]) -> None:
    """Keep the gradients' memory for `empty_gradient`. Call it before setting them to None.

    A CPU has no caching allocator, and faulting a gradient's pages in again takes longer than its update.
    """
    for weight in weights:
        if weight in _spare:
            _spare[weight] = weight.grad


def release_gradients(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        _spare.pop(weight, None)


def is_possible(weight: Tensor) -> bool:
    """Whether the gradient can be added in place.

    It cannot if a hook waits for it, as those of ZeRO's buckets do. DDP's hooks only read `.grad`.
    """
    if not (isinstance(weight, nn.Parameter) and weight.requires_grad) or torch_adapter.has_gradient_hooks(weight):
        return False
    total = weight if weight.grad is None else weight.grad
    return total.dtype == torch.float32 and not total.is_sparse


def is_due(weight: Tensor) -> bool:
    """Whether this backward pass should add to `.grad` itself, and return no gradient for the weight to autograd."""
    return is_possible(weight) and not torch.is_grad_enabled() and torch_adapter.backward_fills_every_grad()


def weight_gradient(weight: Tensor, grad_outputs: Tensor, inputs: Tensor, scale: float = 1.0) -> Tensor | None:
    """Compute a linear layer's weight gradient, times `scale`. Return None if it was added to `.grad` in place."""
    if not is_due(weight):
        result = grad_outputs.T @ inputs
        return result if scale == 1 else result.mul_(scale)
    if weight.grad is None:
        weight.grad = _add_matmul(empty_gradient(weight), grad_outputs.T, inputs, 0, scale)
    else:
        add_matmul(weight.grad, grad_outputs.T, inputs, scale)
    return None


def scaled_gradient(weight: Tensor, gradient: Tensor, scale: Tensor | None) -> Tensor | None:
    """Scale an fp32 gradient, which may be overwritten. Return None if it was added to `.grad` in place."""
    if is_due(weight) and weight.grad is not None:
        if scale is None:
            weight.grad.add_(gradient)
        else:
            weight.grad.addcmul_(gradient, scale)
        return None
    if scale is not None:
        gradient.mul_(scale)
    if not is_due(weight):
        return gradient
    # Tied embeddings then add their rows to this tensor, and allocate none of their own.
    weight.grad = gradient
    return None


def add_matmul(total: Tensor | None, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Compute `total + scale * left @ right`, in fp32 and in place. With no `total`, a new one is allocated."""
    if total is None:
        return _add_matmul(left.new_empty(len(left), right.shape[1], dtype=torch.float32), left, right, 0, scale)
    return _add_matmul(total, left, right, 1, scale)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, beta: int, scale: float) -> Tensor:
    """With a `beta` of 0, `total` is overwritten."""
    if left.dtype == torch.float32:
        return torch.addmm(total, left, right, beta=beta, alpha=scale, out=total)
    # In fp16 the result must overflow as it does in the layouts without this fusion, or they would skip different
    # steps.
    is_bf16_on_gpu = left.is_cuda and left.dtype == torch.bfloat16
    if is_bf16_on_gpu and trials.passes("bf16 matrix multiplications with fp32 sums", _try_fp32_sums, left.device):
        return _add_in_one_kernel(total, left, right, beta, scale)
    rows = len(total) if left.is_cuda else max(_BLOCK_VALUES // total.shape[1], 1)
    for block, factor in zip(total.split(rows), left.split(rows), strict=True):
        result = factor @ right
        if beta:
            block.add_(result, alpha=scale)
        else:
            block.copy_(result if scale == 1 else result.mul_(scale))
    return total


def _add_in_one_kernel(total: Tensor, left: Tensor, right: Tensor, beta: float, scale: float) -> Tensor:
    return torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, alpha=scale, out=total)


def _try_fp32_sums(device: torch.device) -> None:
    def twice(left: Tensor, right: Tensor) -> Tensor:
        # A slice of a flat buffer need not be aligned, and a new sum starts from uninitialised memory.
        total = torch.full((1 + 512 * 512,), torch.nan, device=device)[1:].view(512, 512)
        _add_in_one_kernel(total, left.T, right, 0, 1)
        _add_in_one_kernel(total, left.T, right, 1, 2)
        return total

    factors = torch.randn(2, 333, 512, device=device, dtype=torch.bfloat16)
    trials.assert_agrees(twice, lambda left, right: 3 * left.T @ right, *factors)
