"""As much of the GPU's kernels, and of their trials, as can be checked without one."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from engines.kernels import trials

CPU = torch.device("cpu")


def without_a_gpu(mode, folder):
    command = [sys.executable, "-m", "tests.engines.kernels.liger_without_a_gpu", mode]
    variables = os.environ | {"TRITON_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(Version(version("triton")) < Version("3.8"), reason="its interpreter cannot run the loss")
def test_ligers_loss_and_rope_match_torch_in_tritons_interpreter(tmp_path):
    assert without_a_gpu("interpret", tmp_path) == []


def test_every_launch_of_a_liger_kernel_compiles_for_an_h100(tmp_path):
    names = without_a_gpu("compile", tmp_path)
    counts = [sum(kind in name for name in names) for kind in ("rms_norm", "swiglu", "rope", "cross_entropy")]
    assert counts == [2, 2, 2, 1]


class WrongBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2.1 * gradient


def try_doubling(device, kernel):
    values = torch.randn(100, device=device, dtype=torch.bfloat16, requires_grad=True)
    trials.assert_agrees(kernel, lambda values: 2 * values, values)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda values: values.mul_(2), "Using doubling."),
        (WrongBackwards.apply, "Not using doubling, which failed its trial here (AssertionError: it is off by "),
        (lambda values: values * torch.nan, "it is off by nan"),
        (lambda values: values.no_such_kernel(), "(AttributeError: "),
    ],
)
def test_a_trial_runs_both_passes_once_and_says_how_it_went(kernel, said, caplog):
    caplog.set_level("INFO", "engines")
    state = torch.get_rng_state()
    with torch.no_grad():
        verdicts = [trials.passes("doubling", try_doubling, CPU, kernel) for _ in range(2)]
    assert verdicts == [said.startswith("Using")] * 2
    assert caplog.text.count(said) == 1
    assert torch.equal(torch.get_rng_state(), state)
