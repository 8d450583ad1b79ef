"""The gradient norm, and an optimizer step with gradient clipping."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from engines.kernels.torch_adapter import has_step_pre_hooks

_ROW = 4096


def squared_norm(gradients: Iterable[Tensor], device: torch.device) -> Tensor:
    """Returns an fp64 tensor on the device, without waiting for it."""
    if device.type == "cuda":
        return torch.nn.utils.get_total_norm(list(gradients)).to(device, torch.float64, non_blocking=True).square()
    # On a CPU, an fp32 sum of millions of squares is off by enough to tell one layout from another. A row's is not.
    norms = [torch.zeros(1)]
    for gradient in gradients:
        rows, rest = gradient.reshape(-1).tensor_split([gradient.numel() // _ROW * _ROW])
        norms += [torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1), torch.linalg.vector_norm(rest)[None]]
    return torch.cat(norms).double().square().sum()


def clipped_step(optimizer: Optimizer, squares: float, divisor: float, max_norm: float) -> float:
    """Step with the gradient divided by `divisor` and clipped. `squares` is the complete model's squared norm.

    Returns the norm before clipping. If that is not finite, no step is taken.
    """
    norm = math.sqrt(squares) / divisor
    if not math.isfinite(norm):
        return norm
    if max_norm:
        divisor *= max(1.0, (norm + 1e-6) / max_norm)
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if divisor == 1 or not gradients:
        optimizer.step()
    elif _takes_grad_scale(optimizer):
        # As GradScaler does: the fused kernel then divides each gradient as it reads it.
        vars(optimizer)["grad_scale"] = gradients[0].new_full((), divisor, dtype=torch.float32)
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"]
    else:
        for gradient in gradients:
            gradient.div_(divisor)
        optimizer.step()
    return norm


def _takes_grad_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer can divide the gradient. Not with a pre-step hook, which must see it clipped."""
    is_fused = type(optimizer) is torch.optim.AdamW and all(group["fused"] for group in optimizer.param_groups)
    return is_fused and not has_step_pre_hooks(optimizer)
