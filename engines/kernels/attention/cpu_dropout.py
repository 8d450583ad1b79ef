"""An encoder's attention with dropout in bf16 on a CPU, whose flash kernel has no dropout.

The scores and their softmax are in fp32, and the other matrix multiplications in bf16, as in a GPU's kernel; for
short documents all are in fp32. The backward pass needs the weights before and after dropout, and no mask. The masks
are those of `sdpa.by_document`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from engines.kernels import ops
from engines.kernels.attention.sdpa import AttentionSpec, batches

# Below this length, compiling a bf16 kernel for each new shape costs more than that kernel saves.
_MIN_BF16_LENGTH = 64


def supports(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
    is_plain = not spec.is_causal and spec.window is None and spec.cap is None and 0 < spec.dropout < 1
    is_bf16 = type(query) is Tensor and query.is_cpu and query.dtype == key.dtype == value.dtype == torch.bfloat16
    # A caller who needs second derivatives switches flash attention off, with `sdpa_kernel`.
    return is_plain and is_bf16 and query.shape == key.shape == value.shape and torch.backends.cuda.flash_sdp_enabled()


def attend(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], spec: AttentionSpec) -> Tensor:
    """Attend within each document. The tensors are (tokens, heads, head size)."""
    return _Attention.apply(query, key, value, lengths, spec)


class _Attention(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], spec: AttentionSpec
    ) -> Any:
        output, kept = query.new_empty(query.shape), []
        for (q, k, v), (target,) in zip(_matrices(lengths, query, key, value), batches(lengths, output), strict=True):
            weights = _product(q.float(), k.float().mT, spec.scale).softmax(dim=-1).to(v.dtype)
            dropped = ops.dropout_mask(weights.shape, spec.dropout, 1.0, weights.dtype).mul_(weights)
            target.copy_(_product(dropped, v, 1 / (1 - spec.dropout)).view(target.shape))
            kept += [q, k, v, weights, dropped]
        ctx.save_for_backward(*kept)
        ctx.lengths, ctx.spec = lengths, spec
        return output

    @staticmethod
    @once_differentiable
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, kept = [gradient.new_empty(gradient.shape) for _ in range(3)], iter(ctx.saved_tensors)
        dropout_scale = 1 / (1 - ctx.spec.dropout)
        scale = ctx.spec.scale * dropout_scale
        for (grad,), targets in zip(_matrices(ctx.lengths, gradient), batches(ctx.lengths, *gradients), strict=True):
            q, k, v, weights, dropped = (next(kept) for _ in range(5))
            grad_scores = torch.bmm(grad, v.mT).mul_(dropped)
            grad_scores.addcmul_(weights, grad_scores.sum(dim=-1, keepdim=True), value=-1)
            products = (grad_scores, k, scale), (grad_scores.mT, q, scale), (dropped.mT, grad, dropout_scale)
            for target, factors in zip(targets, products, strict=True):
                target.copy_(_product(*factors).view(target.shape))
        return *gradients, None, None


def _matrices(lengths: Sequence[int], *tensors: Tensor) -> Iterator[list[Tensor]]:
    """For each run of equally long documents, yield each tensor as (documents * heads, length, head size)."""
    is_short = sum(length**2 for length in lengths) < _MIN_BF16_LENGTH * sum(lengths)
    for views in batches(lengths, *(tensor.float() if is_short else tensor for tensor in tensors)):
        # Only the kernels for fp32 are as fast on strided matrices.
        yield [(view if is_short else view.contiguous()).flatten(0, 1) for view in views]


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    result = left.new_empty(len(left), left.shape[1], right.shape[2])
    return result.baddbmm_(left, right, beta=0, alpha=scale)
