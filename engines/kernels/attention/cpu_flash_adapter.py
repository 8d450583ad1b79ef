"""torch's flash attention for a CPU over packed documents, as one operator that a compiled graph can hold.

It computes in fp32 and keeps its tensors as they came, and the output only once. That takes the kernel's forward and
backward operators, which are private to torch. tests/engines/kernels/test_attention.py fails if they change.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from engines.kernels.attention.sdpa import AttentionSpec, at_least_fp32, batches

_Tensors = TypeVar("_Tensors", bound=tuple[Tensor, ...])


def attend(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, spec: AttentionSpec) -> Tensor:
    """Attend within each document. `spec` must have no window, cap or dropout."""
    return _forward(query, key, value, offsets, spec.is_causal, spec.scale)[0]


@torch.library.custom_op("engines::packed_attention", mutates_args=(), device_types="cpu")
def _forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    results = [
        kernel(*map(at_least_fp32, views), 0.0, is_causal, scale=scale)
        for views in batches(offsets.diff().tolist(), query, key, value)
    ]
    return _joined(results, _empty_outputs(query))


@torch.library.custom_op("engines::packed_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    output: Tensor,
    log_sums: Tensor,
    gradient: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    results = [
        kernel(*map(at_least_fp32, views), 0.0, is_causal, scale=scale)
        for views in batches(offsets.diff().tolist(), gradient, query, key, value, output, log_sums)
    ]
    return _joined(results, _empty_gradients(query, key, value))


def _joined(results: list[_Tensors], targets: _Tensors) -> _Tensors:
    """Concatenate and cast the documents' results in a single copy."""
    for parts, target in zip(zip(*results, strict=True), targets, strict=True):
        torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts], out=target)
    return targets


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    precise = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=precise)


def _empty_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.is_causal, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, gradient, ctx.is_causal, ctx.scale), None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
