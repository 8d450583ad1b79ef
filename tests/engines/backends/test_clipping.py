"""Gradient clipping."""

import pytest
import torch

from engines.backends import clipping


def test_a_hook_before_a_fused_optimizers_step_finds_the_gradient_clipped():
    parameter, seen = torch.nn.Parameter(torch.zeros(1)), []
    parameter.grad = torch.tensor([100.0])
    optimizer = torch.optim.AdamW([parameter], fused=True)
    optimizer.register_step_pre_hook(lambda *_: seen.append(parameter.grad.item()))
    assert clipping.clipped_step(optimizer, 100.0**2, divisor=2, max_norm=1) == 50
    assert seen == [pytest.approx(1)]
