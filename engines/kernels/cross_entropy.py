"""The output layer and the cross-entropy in one step, a chunk of positions at a time: the full logits never exist."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engines.data.batch import Batch
from engines.kernels import accumulation, liger_adapter, linear, trials
from engines.models.overriding import overriding

# Each chunk reads the output layer and rewrites its gradient, which a GPU hides only behind a long multiplication.
_CHUNK_ROWS = {"cuda": 2048, "cpu": 512}
# Without Liger, so many rows are taken to fp32 at a time. On a CPU they stay in the cache.
_SOFTMAX_ROWS = {"cuda": 256, "cpu": 16}
# cuBLAS takes slower kernels for a size that is no multiple of 8.
_ALIGNED, _PADDED_TO = 8, 64
_MULTIPLIERS = "logit_scale", "lm_head_multiplier", "output_multiplier"
_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "softcap"


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def candidates(cls, config: Any) -> list["LogitTransform"]:
        """What the config may mean. The trial at the start shows which of them, if any, the model does."""
        scale = math.prod(getattr(config, name, None) or 1.0 for name in _MULTIPLIERS)
        cap = next(filter(None, (getattr(config, name, None) for name in _CAPS)), None)
        # Granite divides by it, HyperCLOVA X multiplies, and MiniCPM3 has applied it before the output layer.
        scaling = getattr(config, "logits_scaling", None) or 1.0
        return [cls(scale / scaling, cap), cls(scale * scaling, cap), cls(scale, cap), cls(cap=cap)]

    def apply(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else torch.tanh(logits * (self.scale / self.cap)) * self.cap


def fused_loss(model: Any, inputs: dict[str, Any], batch: Batch, shape: LogitTransform) -> Tensor:
    """Run the model's own forward pass, with the loss computed in place of its output layer.

    The loss is one call of that layer's module, because ZeRO-3 gathers a weight only around its module's call, and
    all ranks must make equally many.
    """
    head = model.get_output_embeddings()
    losses = []

    def loss_of(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).index_select(0, batch.extras["positions"])
        answers = batch.extras["next_tokens"]
        return _ChunkedLoss.apply(rows, head.weight, head.bias, answers, shape, torch.is_grad_enabled())

    def keep(module: nn.Module, arguments: Any, loss: Tensor) -> Tensor:
        losses.append(loss)
        return loss.new_zeros(1, 1, 1)

    with overriding(head, forward=loss_of), head.register_forward_hook(keep):
        model(**inputs)
    (loss,) = losses
    return loss


def chunk_rows(positions: int, device: torch.device) -> int:
    """For how many of a micro-batch's labelled positions the logits exist at once."""
    chunks = max(math.ceil(positions / _CHUNK_ROWS[device.type]), 1)
    return max(math.ceil(positions / chunks), 1)


class _ChunkedLoss(torch.autograd.Function):
    """A chunk's gradients are made while its logits exist; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        answers: Tensor,
        shape: LogitTransform,
        trains: bool,
    ) -> Tensor:
        dtype, vocabulary = linear.compute_dtype(weight), len(weight)
        needs_hidden, needs_weight, needs_bias = (trains and is_needed for is_needed in ctx.needs_input_grad[:3])
        to_hidden = torch.empty_like(hidden, dtype=dtype) if needs_hidden else None
        to_weight = None
        to_bias = hidden.new_zeros(vocabulary, dtype=torch.float32) if needs_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        size = chunk_rows(len(hidden), hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            hidden, working = hidden.to(dtype), _aligned(weight.to(dtype))
            buffer = hidden.new_empty(size, len(working))
            for start in range(0, len(hidden), size):
                rows = hidden[start : start + size]
                # The padding's logits are zero, and so is their gradient, since nothing writes to them.
                padded = torch.mm(rows, working.T, out=buffer[: len(rows)])
                logits = padded[:, :vocabulary] if bias is None else padded[:, :vocabulary].add_(bias)
                loss += _loss_leaving_gradient(logits, answers[start : start + size], shape)
                if to_hidden is not None:
                    torch.mm(padded, working, out=to_hidden[start : start + size])
                if needs_weight:
                    to_weight = accumulation.add_matmul(to_weight, padded.T, rows)
                if to_bias is not None:
                    to_bias += logits.sum(dim=0, dtype=torch.float32)
        if needs_weight:
            to_weight = torch.zeros_like(weight, dtype=torch.float32) if to_weight is None else to_weight[:vocabulary]
        ctx.weight, ctx.gradients = weight, (to_hidden, to_weight, to_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, *to_loss: Tensor) -> tuple[Tensor | None, ...]:
        (to_hidden, to_weight, to_bias), ctx.gradients = ctx.gradients, None
        (scale,) = to_loss
        if to_weight is not None and accumulation.is_due(ctx.weight) and ctx.weight.grad is not None:
            ctx.weight.grad.addcmul_(to_weight, scale)
            to_weight = None
        elif to_weight is not None and accumulation.is_due(ctx.weight):
            # Tied embeddings then add their rows to this tensor, and make none of their own.
            ctx.weight.grad, to_weight = to_weight.mul_(scale), None
        # The scale is applied in fp32: it need not fit in 16 bits.
        return *(None if g is None else g.float().mul_(scale) for g in (to_hidden, to_weight, to_bias)), *[None] * 3


def _aligned(weight: Tensor) -> Tensor:
    """GPT-2's vocabulary is odd, and so is any to which a token was added."""
    if weight.is_cuda and len(weight) % _ALIGNED:
        return functional.pad(weight, (0, 0, 0, -len(weight) % _PADDED_TO))
    return weight


def _loss_leaving_gradient(logits: Tensor, answers: Tensor, shape: LogitTransform) -> Tensor:
    """The summed cross-entropy. `logits` is overwritten with the loss's gradient with respect to it."""
    form = logits.dtype, logits.shape[1], logits.stride(0), shape
    if logits.is_cuda and trials.passes("Liger's cross-entropy", _try_liger, logits.device, *form):
        return _by_liger(logits, answers, shape).sum()
    rows = _SOFTMAX_ROWS[logits.device.type]
    return torch.cat(
        [_by_torch(*block, shape) for block in zip(logits.split(rows), answers.split(rows), strict=True)]
    ).sum()


def _by_liger(logits: Tensor, answers: Tensor, shape: LogitTransform) -> Tensor:
    if shape.scale == 1:
        return liger_adapter.cross_entropy(logits, answers, shape.cap)
    losses = liger_adapter.cross_entropy(logits.mul_(shape.scale), answers, shape.cap)
    logits.mul_(shape.scale)
    return losses


def _by_torch(logits: Tensor, answers: Tensor, shape: LogitTransform) -> Tensor:
    values = logits.float()
    slope: Tensor | float = shape.scale
    if shape.cap is not None:
        slope = values.mul_(shape.scale / shape.cap).tanh_().square().neg_().add_(1).mul_(shape.scale)
        values.mul_(shape.cap)
    elif shape.scale != 1:
        values.mul_(shape.scale)
    values.sub_(values.amax(dim=1, keepdim=True))
    right = values.gather(1, answers[:, None])
    total = values.exp_().sum(dim=1, keepdim=True)
    values.div_(total).scatter_add_(1, answers[:, None], torch.full_like(right, -1))
    if isinstance(slope, Tensor) or slope != 1:
        values.mul_(slope)
    if values is not logits:
        logits.copy_(values)
    return (total.log() - right)[:, 0]


def _try_liger(device: torch.device, dtype: torch.dtype, vocabulary: int, stride: int, shape: LogitTransform) -> None:
    def by(method: Callable[[Tensor, Tensor, LogitTransform], Tensor]) -> trials.Kernel:
        return lambda padded, answers: (method(padded[:, :vocabulary], answers, shape), padded[:, :vocabulary])

    padded = 3 * torch.randn(_ALIGNED + 1, stride, device=device, dtype=dtype)
    answers = torch.linspace(0, vocabulary - 1, len(padded), device=device).long()
    trials.assert_agrees(by(_by_liger), by(_by_torch), padded, answers)
