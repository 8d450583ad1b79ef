"""A script, since Triton's mode is fixed when it is imported. `interpret` computes; `compile` builds for an H100."""

import os
import sys
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))

import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from engines.kernels import liger_adapter, ops, trials


def interpret():
    """The interpreter cannot run the norm and SwiGLU, and has no tanh for a cap."""
    torch.manual_seed(0)
    padded, labels = 3 * torch.randn(5, 1024), torch.tensor([0, 7, 7, 500, 1000])
    logits, padding = padded[:, :1001].clone().requires_grad_(), padded[:, 1001:].clone()
    expected = functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(liger_adapter.cross_entropy(padded[:, :1001], labels, None), expected)
    torch.testing.assert_close(padded, torch.cat([*torch.autograd.grad(expected.sum(), logits), padding], dim=1))
    for table_rows in (1, 2):
        states = (torch.randn(2, 5, heads, 16).transpose(1, 2).requires_grad_() for heads in (3, 1))
        angles = torch.randn(table_rows, 5, 8).repeat(1, 1, 2)
        trials.assert_agrees(liger_adapter.rope, ops.rope, *states, angles.cos(), angles.sin())


def compile_for_an_h100():
    """Each launch that the adapter makes, forward and backward, at Qwen2.5-0.5B's sizes. Prints the kernels' names."""
    zero = dict.fromkeys(("get_current_device", "get_current_stream"), lambda *_: 0)
    triton.runtime.driver.set_active(SimpleNamespace(**zero, get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    launch = triton.JITFunction.run

    def only_compile(kernel, *arguments, **keywords):
        compiled = launch(kernel, *arguments, **keywords | {"warmup": True})
        assert compiled.asm["cubin"]
        print(compiled.name)

    triton.JITFunction.run = only_compile

    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)

    tables = ones(2, 1, 3, 64).detach()
    outputs = [
        liger_adapter.rms_norm(ones(1, 3, 896), torch.ones(896, requires_grad=True), 1e-6),
        liger_adapter.swiglu(ones(1, 3, 4864), ones(1, 3, 4864)),
        *liger_adapter.rope(ones(1, 3, 14, 64).transpose(1, 2), ones(1, 3, 2, 64).transpose(1, 2), *tables),
    ]
    torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)), retain_graph=True)
    liger_adapter.cross_entropy(ones(3, 151936).detach(), torch.arange(3), 30.0)


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for_an_h100()
