"""Liger's Triton kernels, in the form that the layers and the loss call. Each is used only once its trial has passed.

Importing Liger takes seconds and needs Triton, so only a run on a GPU does it, within a trial.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from engines.data import IGNORE_INDEX
from engines.kernels.torch_adapter import backward_retains_graph

_MAX_BLOCK_SIZE = 32768


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Not in place: after a norm that feeds the residual stream, the incoming gradient is that stream's too.
    return LigerRMSNormFunction.apply(hidden, weight, epsilon, 0.0, "llama", False)


def swiglu(gate: Tensor, values: Tensor) -> Tensor:
    """Compute `silu(gate) * values`. The backward pass overwrites both inputs."""
    return _LigerSwiglu.apply(gate.contiguous(), values.contiguous())


class _LigerSwiglu(torch.autograd.Function):
    """Liger's own function would give a wrong gradient, with no error, in a second backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor) -> Tensor:
        from liger_kernel.ops.swiglu import swiglu_forward

        ctx.save_for_backward(gate, values)
        return swiglu_forward(gate, values)[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        from liger_kernel.ops.swiglu import swiglu_backward

        saved = map(torch.clone, ctx.saved_tensors) if backward_retains_graph() else ctx.saved_tensors
        return swiglu_backward(*saved, gradient.contiguous())


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply RoPE out of place. Liger's other RoPE overwrites the query and the key, which a model may read again."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    rows, _, tokens, head_size = query.shape
    states = (tensor.transpose(1, 2).flatten(0, 1)[None] for tensor in (query, key))
    tables = (table.expand(rows, -1, -1).flatten(0, 1) for table in (cos, sin))
    rotated = LigerStridedRopeFunction.apply(*states, *tables, head_size, 1)
    query, key = (tensor.view(rows, tokens, -1, head_size).transpose(1, 2) for tensor in rotated)
    return query, key


def cross_entropy(
    logits: Tensor, labels: Tensor, cap: float | None, leaves_gradient: bool = True, smoothing: float = 0.0
) -> Tensor:
    """Return each row's loss in fp32. If `leaves_gradient`, it overwrites `logits`, whose rows may be strided.

    Liger's own wrappers read the labels on the host, which waits for the device, so its kernel is launched here.
    """
    import triton
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    rows, columns = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    liger_cross_entropy_kernel[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=labels,
        Y_stride=labels.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=columns,
        reduction="sum",
        label_smoothing=smoothing,
        softcap=cap,
        HAS_SOFTCAPPING=cap is not None,
        HAS_GRADIENTS=leaves_gradient,
        BLOCK_SIZE=min(_MAX_BLOCK_SIZE, triton.next_power_of_2(columns)),
        num_warps=16 if torch.version.hip else 32,
        **_UNUSED_BY_CROSS_ENTROPY,
    )
    return losses


_UNUSED_BY_CROSS_ENTROPY = {
    **dict.fromkeys(("weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr")),
    **dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride", "n_non_ignore"), 0),
    **dict.fromkeys(("sum_non_ignore_weight", "weight_sum", "lse_square_scale"), 0.0),
    **dict.fromkeys(("RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"), False),
    "ignore_index": IGNORE_INDEX,
}
