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
# Without Liger, this many rows are cast to fp32 at a time. On a CPU they stay in the cache.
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
        """Return the transforms that the config may mean. A check on the probe model finds the right one, if any."""
        scale = math.prod(getattr(config, name, None) or 1.0 for name in _MULTIPLIERS)
        cap = next(filter(None, (getattr(config, name, None) for name in _CAPS)), None)
        # Granite divides by it, HyperCLOVA X multiplies, and MiniCPM3 has applied it before the output layer.
        scaling = getattr(config, "logits_scaling", None) or 1.0
        return [cls(scale / scaling, cap), cls(scale * scaling, cap), cls(scale, cap), cls(cap=cap)]

    def apply(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else torch.tanh(logits * (self.scale / self.cap)) * self.cap


def fused_loss(model: Any, inputs: dict[str, Any], batch: Batch, transform: LogitTransform) -> Tensor:
    """Run the model's own forward pass, with the loss computed in place of its output layer.

    The loss is one call of that layer's module, because ZeRO-3 gathers a weight only around its module's call, and
    all ranks must make equally many.
    """
    head = model.get_output_embeddings()
    losses = []

    def loss_of(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).index_select(0, batch.extras["positions"])
        labels = batch.extras["next_tokens"]
        return _ChunkedLoss.apply(rows, head.weight, head.bias, labels, transform, torch.is_grad_enabled())

    def keep(module: nn.Module, arguments: Any, loss: Tensor) -> Tensor:
        losses.append(loss)
        return loss.new_zeros(1, 1, 1)

    with overriding(head, forward=loss_of), head.register_forward_hook(keep):
        model(**inputs)
    (loss,) = losses
    return loss


def chunk_rows(positions: int, device: torch.device) -> int:
    """Return for how many of a micro-batch's labelled positions the logits are held at once."""
    chunks = max(math.ceil(positions / _CHUNK_ROWS[device.type]), 1)
    return max(math.ceil(positions / chunks), 1)


class _ChunkedLoss(torch.autograd.Function):
    """Computes each chunk's gradients while its logits exist. The backward pass only scales them."""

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
        dtype, vocab_size = linear.compute_dtype(weight), len(weight)
        needs_hidden, needs_weight, needs_bias = (is_training and is_needed for is_needed in ctx.needs_input_grad[:3])
        grad_hidden = torch.empty_like(hidden, dtype=dtype) if needs_hidden else None
        grad_weight = None
        grad_bias = hidden.new_zeros(vocab_size, dtype=torch.float32) if needs_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        size = chunk_rows(len(hidden), hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            hidden, compute_weight = hidden.to(dtype), _aligned(weight.to(dtype))
            buffer = hidden.new_empty(size, len(compute_weight))
            for start in range(0, len(hidden), size):
                rows = hidden[start : start + size]
                # The padding's logits are zero, and so is their gradient, since nothing writes to them.
                padded = torch.mm(rows, compute_weight.T, out=buffer[: len(rows)])
                logits = padded[:, :vocab_size] if bias is None else padded[:, :vocab_size].add_(bias)
                loss += _loss_leaving_gradient(logits, labels[start : start + size], transform)
                if grad_hidden is not None:
                    torch.mm(padded, compute_weight, out=grad_hidden[start : start + size])
                if needs_weight:
                    grad_weight = accumulation.add_matmul(grad_weight, padded.T, rows)
                if grad_bias is not None:
                    grad_bias += logits.sum(dim=0, dtype=torch.float32)
        if needs_weight:
            grad_weight = (
                torch.zeros_like(weight, dtype=torch.float32) if grad_weight is None else grad_weight[:vocab_size]
            )
        ctx.weight, ctx.gradients = weight, (grad_hidden, grad_weight, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden, grad_weight, grad_bias), ctx.gradients = ctx.gradients, None
        (scale,) = grad_outputs
        if grad_weight is not None and accumulation.is_due(ctx.weight) and ctx.weight.grad is not None:
            ctx.weight.grad.addcmul_(grad_weight, scale)
            grad_weight = None
        elif grad_weight is not None and accumulation.is_due(ctx.weight):
            # Tied embeddings then add their rows to this tensor, and allocate none of their own.
            ctx.weight.grad, grad_weight = grad_weight.mul_(scale), None
        # The scale is applied in fp32: it need not fit in 16 bits.
        gradients = [
            None if grad is None else grad.float().mul_(scale) for grad in (grad_hidden, grad_weight, grad_bias)
        ]
        return *gradients, None, None, None


def _aligned(weight: Tensor) -> Tensor:
    """Pad the vocabulary to a size that is fast on a GPU. GPT-2's is odd, and so is any to which a token was added."""
    if weight.is_cuda and len(weight) % _ALIGNED:
        return functional.pad(weight, (0, 0, 0, -len(weight) % _PADDED_TO))
    return weight


def _loss_leaving_gradient(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    """Return the summed cross-entropy, and overwrite `logits` with its gradient."""
    trial_arguments = logits.dtype, logits.shape[1], logits.stride(0), transform
    if logits.is_cuda and trials.passes("Liger's cross-entropy", _try_liger, logits.device, *trial_arguments):
        return _by_liger(logits, labels, transform).sum()
    rows = _SOFTMAX_ROWS[logits.device.type]
    return torch.cat(
        [_by_torch(*block, transform) for block in zip(logits.split(rows), labels.split(rows), strict=True)]
    ).sum()


def _by_liger(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    if transform.scale == 1:
        return liger_adapter.cross_entropy(logits, labels, transform.cap)
    losses = liger_adapter.cross_entropy(logits.mul_(transform.scale), labels, transform.cap)
    logits.mul_(transform.scale)
    return losses


def _by_torch(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    values = logits.float()
    slope: Tensor | float = transform.scale
    if transform.cap is not None:
        slope = values.mul_(transform.scale / transform.cap).tanh_().square().neg_().add_(1).mul_(transform.scale)
        values.mul_(transform.cap)
    elif transform.scale != 1:
        values.mul_(transform.scale)
    values.sub_(values.amax(dim=1, keepdim=True))
    label_logits = values.gather(1, labels[:, None])
    total = values.exp_().sum(dim=1, keepdim=True)
    values.div_(total).scatter_add_(1, labels[:, None], torch.full_like(label_logits, -1))
    if isinstance(slope, Tensor) or slope != 1:
        values.mul_(slope)
    if values is not logits:
        logits.copy_(values)
    return (total.log() - label_logits)[:, 0]


def _try_liger(
    device: torch.device, dtype: torch.dtype, vocab_size: int, stride: int, transform: LogitTransform
) -> None:
    def by(method: Callable[[Tensor, Tensor, LogitTransform], Tensor]) -> trials.Kernel:
        return lambda padded, labels: (method(padded[:, :vocab_size], labels, transform), padded[:, :vocab_size])

    padded = 3 * torch.randn(_ALIGNED + 1, stride, device=device, dtype=dtype)
    labels = torch.linspace(0, vocab_size - 1, len(padded), device=device).long()
    trials.assert_agrees(by(_by_liger), by(_by_torch), padded, labels)
