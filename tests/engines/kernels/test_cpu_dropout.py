"""Attention with dropout in bf16 on a CPU, and the masks that it shares with the other layers."""

import numpy as np
import pytest
import torch

from engines.kernels import ops
from engines.kernels.attention import cpu_dropout, sdpa
from engines.kernels.attention.sdpa import AttentionSpec

SPEC = AttentionSpec(0.25, is_causal=False, dropout=0.3)


@pytest.mark.parametrize("lengths", [(40, 7, 7, 1), (100, 7, 7, 1)])
def test_outputs_and_gradients_are_those_of_fp32_to_rounding(lengths):
    *states, gradient = torch.randn(4, sum(lengths), 3, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert cpu_dropout.supports(*states, SPEC)

    def with_gradients(attend, dtype):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, states)]
        torch.manual_seed(1)
        output = attend(*inputs, lengths, SPEC)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return output, *torch.autograd.grad(output, inputs, gradient.to(dtype))

    exact = with_gradients(sdpa.by_document, torch.float32)
    for ours, expected in zip(with_gradients(cpu_dropout.attend, torch.bfloat16), exact, strict=True):
        assert (ours - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_seed_gives_the_mask_that_it_gave_in_earlier_releases(dtype):
    shape = (3, 50_001)
    torch.manual_seed(0)
    draws = np.random.PCG64(int(torch.randint(2**62, ()))).random_raw(75_002).view(np.uint32)[:-1]
    expected = torch.from_numpy((draws >= np.uint32(0.1 * 2**32)) * np.float32(1 / 0.9)).view(shape).to(dtype)
    torch.manual_seed(0)
    assert torch.equal(ops.dropout(torch.ones(shape, dtype=dtype), 0.1), expected)
