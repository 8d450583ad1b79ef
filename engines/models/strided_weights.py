"""Random weights of any shape that take almost no memory, and that are multiplied in almost no time.

A large weight is a view of a short random vector, with a stride of one along every axis. It is a tensor like any other,
so every operator accepts it. Only a matrix multiplication would be slow, and `CheapMatmuls` replaces that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MAX_DENSE_VALUES = 2**15
_RANK = 16
_MATMULS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}


def random_weight(shape: torch.Size) -> Tensor:
    """Return a weight large enough that a layer changes its input by about the input's size. No gate or scale is 0."""
    if sum(size > 1 for size in shape) <= 1:
        return torch.empty(shape).uniform_(0.25, 1)
    scale = shape[-1] ** -0.5
    if shape.numel() <= _MAX_DENSE_VALUES:
        return torch.randn(shape).mul_(scale)
    return torch.randn(sum(shape)).mul_(scale).as_strided(shape, [1] * len(shape))


class CheapMatmuls(TorchFunctionMode):
    """In this mode a strided weight multiplies as a low-rank matrix in which every input affects every output."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) > 1 and _is_strided(args[1]):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            output = _multiply(args[0], args[1].T)
            return output if bias is None else output + bias
        if func is torch.addmm and not kwargs and _is_strided(args[2]):
            return args[0] + _multiply(args[1], args[2])
        if func in _MATMULS and len(args) == 2 and _is_strided(args[1]):
            return _multiply(*args, **kwargs)
        return func(*args, **kwargs)


def _is_strided(weight: Tensor) -> bool:
    return weight.stride()[-2:] == (1, 1) and min(weight.shape[-2:]) > _RANK


def _multiply(inputs: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Sum the inputs into a few groups, with random signs, and multiply the sums by the weight's first rows."""
    signs = weight[:, 0].sign() if weight.ndim == 2 else weight[..., None, :, 0].sign()
    groups = math.ceil(inputs.shape[-1] / _RANK)
    padded = functional.pad(inputs * signs, (0, groups * _RANK - inputs.shape[-1]))
    sums = padded.unflatten(-1, (groups, _RANK)).sum(dim=-2)
    return torch.matmul(sums, weight[..., :_RANK, :].contiguous(), out=out)
