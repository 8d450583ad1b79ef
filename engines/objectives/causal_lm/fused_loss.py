"""The output layer and the cross-entropy in one step, a chunk of positions at a time: the full logits never exist."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from engines.models.overriding import overriding
from engines.objectives.base import Batch

_CHUNK_ROWS = 512


@dataclass(frozen=True)
class LogitShape:
    """What a model does to its output layer's result: `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitShape":
        """As far as the config shows it. The check at the start catches a model that does something else."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))


def fused_loss(model: Any, inputs: dict[str, Any], batch: Batch, shape: LogitShape) -> Tensor:
    """Run the model's own forward pass, with the loss computed in place of its output layer.

    The loss is one call of that layer's module, because ZeRO-3 gathers a weight only around its module's call, and
    all ranks must make equally many.
    """
    head = model.get_output_embeddings()
    losses = []

    def loss_of(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).index_select(0, batch.extras["positions"])
        answers = batch.extras["answers"]
        return _ChunkedLoss.apply(rows, head.weight, head.bias, answers, shape, torch.is_grad_enabled())

    def keep(module: nn.Module, arguments: Any, loss: Tensor) -> Tensor:
        losses.append(loss)
        return loss.new_zeros(1, 1, 1)

    with overriding(head, forward=loss_of), head.register_forward_hook(keep):
        model(**inputs)
    (loss,) = losses
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """A chunk's gradients are made while its logits exist; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, answers: Tensor, shape: LogitShape, trains: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        ctx.dtypes = hidden.dtype, weight.dtype, weight.dtype
        ctx.gradients = to_hidden, to_weight, to_bias = [
            torch.zeros_like(tensor, dtype=torch.float32) if trains and is_needed and tensor is not None else None
            for tensor, is_needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        loss = hidden.new_zeros((), dtype=torch.float32)
        size = math.ceil(len(hidden) / math.ceil(len(hidden) / _CHUNK_ROWS)) if len(hidden) else 1
        with torch.autocast(device, enabled=False):
            hidden, weight = hidden.to(dtype), weight.to(dtype)
            for start in range(0, len(hidden), size):
                rows = slice(start, start + size)
                # A CPU writes rows as long as a vocabulary slowly, and a GPU wants them for their alignment.
                logits = ((weight @ hidden[rows].T).T if device == "cpu" else hidden[rows] @ weight.T).float()
                loss += _loss_leaving_gradient(logits if bias is None else logits.add_(bias), answers[rows], shape)
                gradient = logits.to(dtype)
                if to_hidden is not None:
                    to_hidden[rows] = gradient @ weight
                if to_weight is not None and dtype == torch.float32:
                    to_weight.addmm_(gradient.T, hidden[rows])
                elif to_weight is not None:
                    to_weight += gradient.T @ hidden[rows]
                if to_bias is not None:
                    to_bias += logits.sum(dim=0)
        return loss

    @staticmethod
    def backward(ctx: Any, *to_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [g if g is None else g.mul_(to_loss[0]).to(d) for g, d in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None, None


def _loss_leaving_gradient(logits: Tensor, answers: Tensor, shape: LogitShape) -> Tensor:
    """The summed cross-entropy. `logits` is overwritten with the loss's gradient with respect to it."""
    slope: Tensor | float = shape.scale
    if shape.cap is not None:
        slope = logits.mul_(shape.scale / shape.cap).tanh_().square().neg_().add_(1).mul_(shape.scale)
        logits.mul_(shape.cap)
    elif shape.scale != 1:
        logits.mul_(shape.scale)
    logits.sub_(logits.amax(dim=1, keepdim=True))
    right = logits.gather(1, answers[:, None])
    total = logits.exp_().sum(dim=1, keepdim=True)
    logits.div_(total).scatter_add_(1, answers[:, None], torch.full_like(right, -1))
    if isinstance(slope, Tensor) or slope != 1:
        logits.mul_(slope)
    return (total.log() - right).sum()
