"""The start-up trial of a GPU's kernel passes only one that is right."""

import pytest
import torch

from engines.kernels import trials

CPU = torch.device("cpu")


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
