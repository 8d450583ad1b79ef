"""The output layer and the cross-entropy in one step, a chunk of positions at a time: the full logits never exist."""

import functools
import math
from collections.abc import Callable, Iterator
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
SOFTMAX_ROWS = {"cuda": 256, "cpu": 16}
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
    """Run the model's own forward pass, with the summed loss computed in place of its output layer."""

    def loss_of(rows: Tensor, head: nn.Linear) -> Tensor:
        return linear_cross_entropy(rows, head.weight, head.bias, batch.extras["next_tokens"], transform)

    return in_place_of_head(model, inputs, batch.extras["positions"], loss_of)


def linear_cross_entropy(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitTransform, smoothing: float = 0.0
) -> Tensor:
    """Return the summed cross-entropy of a linear layer's outputs, with label smoothing as torch defines it."""
    return _ChunkedLoss.apply(rows, weight, bias, labels, transform, smoothing, torch.is_grad_enabled())


def cross_entropy_in_place(logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float = 0.0) -> Tensor:
    """Return the summed cross-entropy of logits that nothing else reads. They are overwritten with their gradient."""
    return _LossInPlace.apply(logits, labels, transform, smoothing)


def in_place_of_head(
    model: Any, inputs: dict[str, Any], positions: Tensor, function: Callable[[Tensor, nn.Linear], Tensor]
) -> Tensor:
    """Run the model, and return `function` of the hidden states at the flat `positions` and of the output layer.

    It runs as one call of that layer's module, because ZeRO-3 gathers a weight only around its module's call, and
    all ranks must make equally many.
    """
    head = model.get_output_embeddings()
    results = []

    def forward(hidden: Tensor) -> Tensor:
        return function(hidden.flatten(0, -2).index_select(0, positions), head)

    def keep(module: nn.Module, arguments: Any, result: Tensor) -> Tensor:
        results.append(result)
        return result.new_zeros(1, 1, 1)

    with overriding(head, forward=forward), head.register_forward_hook(keep):
        model(**inputs)
    (result,) = results
    return result


def chunk_rows(positions: int, device: torch.device) -> int:
    """Return for how many of a micro-batch's labelled positions the logits are held at once."""
    chunks = max(math.ceil(positions / _CHUNK_ROWS[device.type]), 1)
    return max(math.ceil(positions / chunks), 1)


def logit_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's rows, and its logits with and without the padding of an `aligned` weight.

    All chunks share one buffer. The padding's logits are zero, and so is their gradient, since nothing writes to them.
    """
    size = chunk_rows(len(hidden), hidden.device)
    buffer = hidden.new_empty(size, len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, min(start + size, len(hidden)))
        padded = torch.mm(hidden[rows], weight.T, out=buffer[: rows.stop - start])
        yield rows, padded, padded[:, :vocab_size] if bias is None else padded[:, :vocab_size].add_(bias)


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
        smoothing: float,
        is_training: bool,
    ) -> Tensor:
        dtype, vocab_size = linear.compute_dtype(weight), len(weight)
        needs_hidden, needs_weight, needs_bias = (is_training and is_needed for is_needed in ctx.needs_input_grad[:3])
        grad_hidden = torch.empty_like(hidden, dtype=dtype) if needs_hidden else None
        grad_weight = None
        grad_bias = hidden.new_zeros(vocab_size, dtype=torch.float32) if needs_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            hidden, compute_weight = hidden.to(dtype), aligned(weight.to(dtype))
            for rows, padded, logits in logit_chunks(hidden, compute_weight, bias, vocab_size):
                loss += token_losses(logits, labels[rows], transform, leaves_gradient=True, smoothing=smoothing).sum()
                if grad_hidden is not None:
                    torch.mm(padded, compute_weight, out=grad_hidden[rows])
                if needs_weight:
                    grad_weight = accumulation.add_matmul(grad_weight, padded.T, hidden[rows])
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
        # The scale is applied in fp32: it need not fit in 16 bits.
        grad_hidden, grad_bias = (
            None if grad is None else grad.float().mul_(scale) for grad in (grad_hidden, grad_bias)
        )
        if grad_weight is not None:
            grad_weight = accumulation.scaled_gradient(ctx.weight, grad_weight, scale)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


class _LossInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, transform: LogitTransform, smoothing: float) -> Tensor:
        ctx.gradient = logits.detach()
        return token_losses(ctx.gradient, labels, transform, leaves_gradient=True, smoothing=smoothing).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_(*grad_outputs), None, None, None


def aligned(weight: Tensor) -> Tensor:
    """Pad the vocabulary to a size that is fast on a GPU. GPT-2's is odd, and so is any to which a token was added."""
    if weight.is_cuda and len(weight) % _ALIGNED:
        return functional.pad(weight, (0, 0, 0, -len(weight) % _PADDED_TO))
    return weight


def token_losses(
    logits: Tensor, labels: Tensor, transform: LogitTransform, *, leaves_gradient: bool, smoothing: float = 0.0
) -> Tensor:
    """Return each row's cross-entropy in fp32. `logits` is overwritten: with the gradient, if `leaves_gradient`."""
    name = "Liger's cross-entropy" if leaves_gradient else "Liger's cross-entropy with no gradient"
    trial_arguments = logits.dtype, logits.shape[1], logits.stride(0), transform, leaves_gradient, smoothing
    if logits.is_cuda and trials.passes(name, _try_liger, logits.device, *trial_arguments):
        return _by_liger(logits, labels, transform, leaves_gradient, smoothing)
    rows = SOFTMAX_ROWS[logits.device.type]
    blocks = zip(logits.split(rows), labels.split(rows), strict=True)
    return torch.cat([_by_torch(*block, transform, leaves_gradient, smoothing) for block in blocks])


def _by_liger(
    logits: Tensor, labels: Tensor, transform: LogitTransform, leaves_gradient: bool, smoothing: float
) -> Tensor:
    if transform.scale != 1:
        logits.mul_(transform.scale)
    losses = liger_adapter.cross_entropy(logits, labels, transform.cap, leaves_gradient, smoothing)
    if transform.scale != 1 and leaves_gradient:
        logits.mul_(transform.scale)
    return losses


def _by_torch(
    logits: Tensor, labels: Tensor, transform: LogitTransform, leaves_gradient: bool, smoothing: float
) -> Tensor:
    values = logits.float()
    slope: Tensor | float = transform.scale
    if transform.cap is not None:
        values.mul_(transform.scale / transform.cap).tanh_()
        if leaves_gradient:
            slope = values.square().neg_().add_(1).mul_(transform.scale)
        values.mul_(transform.cap)
    elif transform.scale != 1:
        values.mul_(transform.scale)
    values.sub_(values.amax(dim=1, keepdim=True))
    label_logits = values.gather(1, labels[:, None])
    if smoothing:
        label_logits.lerp_(values.mean(dim=1, keepdim=True), smoothing)
    total = values.exp_().sum(dim=1, keepdim=True)
    if leaves_gradient:
        values.div_(total).scatter_add_(1, labels[:, None], torch.full_like(label_logits, smoothing - 1))
        if smoothing:
            values.sub_(smoothing / values.shape[1])
        if isinstance(slope, Tensor) or slope != 1:
            values.mul_(slope)
        if values is not logits:
            logits.copy_(values)
    return (total.log() - label_logits)[:, 0]


def _try_liger(
    device: torch.device,
    dtype: torch.dtype,
    vocab_size: int,
    stride: int,
    transform: LogitTransform,
    leaves_gradient: bool,
    smoothing: float,
) -> None:
    def by(method: Callable[..., Tensor], padded: Tensor, labels: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = padded[:, :vocab_size]
        losses = method(logits, labels, transform, leaves_gradient, smoothing)
        return (losses, logits) if leaves_gradient else losses

    padded = 3 * torch.randn(_ALIGNED + 1, stride, device=device, dtype=dtype)
    labels = torch.linspace(0, vocab_size - 1, len(padded), device=device).long()
    trials.assert_agrees(functools.partial(by, _by_liger), functools.partial(by, _by_torch), padded, labels)
