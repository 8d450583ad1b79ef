"""Each token's log-probability, computed in place of the output layer, a chunk of positions at a time.

The fused loss weighs all tokens alike, so it can sum their gradients in its forward pass. A preference loss weighs each
answer by how the pair came out, which is known only in the backward pass. That leaves three cases:

- With no gradient, a chunk costs one matrix multiplication.
- With a frozen output layer, the forward pass keeps each token's unscaled gradient, and the backward pass scales it.
- With a trained one, the backward pass computes each chunk's logits again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from engines.kernels import accumulation, linear
from engines.kernels.cross_entropy import (
    SOFTMAX_ROWS,
    LogitTransform,
    aligned,
    in_place_of_head,
    logit_chunks,
    token_losses,
)


def token_log_probs(
    model: Any, inputs: dict[str, Any], positions: Tensor, next_tokens: Tensor, transform: LogitTransform
) -> Tensor:
    """Run the model, and return the fp32 log-probability of each of `next_tokens`.

    Each is predicted from the hidden state at its flat index in `positions`. An index may occur twice.
    """

    def log_probs_of(rows: Tensor, head: nn.Linear) -> Tensor:
        is_training = torch.is_grad_enabled()
        if is_training and any(parameter.requires_grad for parameter in head.parameters()):
            return _TrainedHead.apply(rows, head.weight, head.bias, next_tokens, transform)
        return _FrozenHead.apply(rows, head.weight, head.bias, next_tokens, transform, is_training)

    return in_place_of_head(model, inputs, positions, log_probs_of)


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: LogitTransform,
        is_training: bool,
    ) -> Tensor:
        dtype = linear.compute_dtype(weight)
        grad_hidden = torch.empty_like(hidden, dtype=dtype) if is_training and ctx.needs_input_grad[0] else None
        ctx.save_for_backward(grad_hidden)
        compute_weight = aligned(weight.to(dtype))
        return _log_probs(hidden.to(dtype), compute_weight, bias, len(weight), labels, transform, grad_hidden)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        # The product is in fp32: a token's weight need not fit in 16 bits.
        return grad_hidden * -gradient[:, None], None, None, None, None, None


class _TrainedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitTransform
    ) -> Tensor:
        dtype = linear.compute_dtype(weight)
        hidden, compute_weight = hidden.to(dtype), aligned(weight.to(dtype))
        ctx.save_for_backward(hidden, compute_weight, bias, labels)
        ctx.weight, ctx.vocab_size, ctx.transform = weight, len(weight), transform
        return _log_probs(hidden, compute_weight, bias, len(weight), labels, transform)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, compute_weight, bias, labels = ctx.saved_tensors
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        # The kernels give the gradient of the cross-entropy, which is minus the log-probability.
        scales = -gradient[:, None]
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = _WeightGradient(ctx.weight, compute_weight, scales) if needs_weight else None
        grad_bias = hidden.new_zeros(ctx.vocab_size, dtype=torch.float32) if needs_bias else None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, padded, logits in logit_chunks(hidden, compute_weight, bias, ctx.vocab_size):
                token_losses(logits, labels[rows], ctx.transform, leaves_gradient=True)
                if grad_hidden is not None:
                    torch.mm(padded, compute_weight, out=grad_hidden[rows])
                if grad_weight is not None:
                    grad_weight.add(padded, hidden[rows], scales[rows])
                if grad_bias is not None:
                    _add_scaled_rows(grad_bias, logits, scales[rows, 0])
        return (
            None if grad_hidden is None else grad_hidden * scales,
            None if grad_weight is None else grad_weight.finish(),
            grad_bias,
            None,
            None,
        )


class _WeightGradient:
    """Sums the output layer's gradient over the chunks, in fp32, and straight into `.grad` where that is possible.

    A token's scale goes on its hidden state, in fp32. The logits' gradient is far larger, and full of tiny numbers.
    """

    def __init__(self, weight: Tensor, compute_weight: Tensor, scales: Tensor) -> None:
        self._weight = weight
        # The scales need not fit in fp16, so the sum is taken in units of the largest. bf16 has fp32's range.
        self._unit = None
        if compute_weight.dtype == torch.float16 and len(scales):
            self._unit = scales.abs().amax().clamp_(min=torch.finfo(torch.float32).tiny)
        is_plain = self._unit is None and len(compute_weight) == len(weight)
        self._is_in_place = is_plain and accumulation.is_due(weight) and weight.grad is not None
        self._total = weight.grad if self._is_in_place else None

    def add(self, grad_logits: Tensor, hidden: Tensor, scales: Tensor) -> None:
        scaled = hidden * (scales if self._unit is None else scales / self._unit)
        self._total = accumulation.add_matmul(self._total, grad_logits.T, scaled.to(hidden.dtype))

    def finish(self) -> Tensor | None:
        """Return the gradient, or None if it has been added to `.grad`."""
        if self._is_in_place:
            return None
        total = torch.zeros_like(self._weight, dtype=torch.float32) if self._total is None else self._total
        return accumulation.scaled_gradient(self._weight, total[: len(self._weight)], self._unit)


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    vocab_size: int,
    labels: Tensor,
    transform: LogitTransform,
    grad_hidden: Tensor | None = None,
) -> Tensor:
    """Return the log-probabilities, and fill `grad_hidden`, if given, with the gradient of each one's negative."""
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows, padded, logits in logit_chunks(hidden, weight, bias, vocab_size):
            losses[rows] = token_losses(logits, labels[rows], transform, leaves_gradient=grad_hidden is not None)
            if grad_hidden is not None:
                torch.mm(padded, weight, out=grad_hidden[rows])
    return losses.neg_()


def _add_scaled_rows(total: Tensor, rows: Tensor, scales: Tensor) -> None:
    size = SOFTMAX_ROWS[rows.device.type]
    for block, block_scales in zip(rows.split(size), scales.split(size), strict=True):
        total.addmv_(block.float().T, block_scales)
