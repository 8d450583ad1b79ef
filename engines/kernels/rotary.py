"""Gives an attention module the RoPE kernel.

transformers rotates by a function that a model's file holds as a global. That global is left alone: the module runs a
copy of its own `forward`, which looks the name up elsewhere.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from engines.kernels import ops

_NAME = "apply_rotary_pos_emb"
_MISMATCH_ERRORS = AttributeError, IndexError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError


def fused_forward(cls: Any, modules: Iterable[nn.Module]) -> Callable[..., Any] | None:
    """Return a `forward` that uses the kernel, if the class and its tables in `modules` rotate as Llama's do."""
    inner = inspect.unwrap(cls.forward)
    if not isinstance(inner, FunctionType) or _NAME not in inner.__code__.co_names:
        return None
    theirs: Any = inner.__globals__.get(_NAME)
    embeddings = [m for m in modules if type(m).__module__ == cls.__module__ and "RotaryEmbedding" in type(m).__name__]
    try:
        if not (embeddings and all(map(_has_equal_halves, embeddings)) and _rotates_like_the_kernel(theirs)):
            return None
    except _MISMATCH_ERRORS:
        return None

    def rotate(*tensors: Any, **options: Any) -> Any:
        return ops.rope(*tensors) if not options and _suit_the_kernel(tensors) else theirs(*tensors, **options)

    return _with_global(cls.forward, rotate)


def _suit_the_kernel(tensors: tuple[Any, ...]) -> bool:
    if len(tensors) != 4:
        return False
    query, key, cos, sin = tensors
    is_one_dtype = query.dtype == cos.dtype or torch.is_autocast_enabled(query.device.type)
    rotates_full_head = query.ndim == 4 and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
    return is_one_dtype and query.dtype == key.dtype and rotates_full_head and not cos.requires_grad


def _rotates_like_the_kernel(theirs: Any) -> bool:
    query, key, angles = torch.randn(3, 1, 3, 5, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    angles = angles[:, 0, :, :4].repeat(1, 1, 2)
    tensors = query, key, angles.cos(), angles.sin()
    pairs = zip(theirs(*tensors), ops.rope(*tensors), strict=True)
    return all(own.shape == ours.shape and torch.allclose(own, ours, atol=1e-5) for own, ours in pairs)


def _has_equal_halves(embedding: Any) -> bool:
    # Some keep the longest length that they have seen.
    embedding = copy.deepcopy(embedding).cpu()
    inputs = torch.zeros(1, device="cpu"), torch.arange(4, device="cpu")[None]
    if "layer_type" in inspect.signature(embedding.forward).parameters:
        tables: list[Tensor] = [t for kind in set(embedding.config.layer_types) for t in embedding(*inputs, kind)]
    else:
        tables = embedding(*inputs)
    return all(torch.equal(*table.chunk(2, dim=-1)) for table in tables)


def _with_global(function: Any, rotate: Callable[..., Any]) -> Any:
    """Copy the function and its decorators, with `rotate` in place of the RoPE global."""
    names, closure = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        cells = closure or ()
        closure = tuple(CellType(_with_global(wrapped, rotate)) if c == CellType(wrapped) else c for c in cells)
    else:
        names = {**names, _NAME: rotate}
    made = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made
