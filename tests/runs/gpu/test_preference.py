"""Preference tuning on a CUDA device: the shared prompt's kernel, the log-probabilities, and whole runs."""

import itertools

import pytest
import torch

from engines.kernels.cross_entropy import LogitTransform
from tests.support import output_layers, shared_prompts
from tests.support.gpus import allow_fp16, device, failed_trials, in_precision, logged, on_gpus, wider_qwen
from tests.support.output_layers import errors
from tests.support.parity import PLAIN
from tests.support.preferences import pairs, plain_preference_training, train_on
from tests.support.ranks import IS_REHEARSAL
from tests.support.reference import assert_same_curve

pytestmark = pytest.mark.gpu
# Kernels work in tiles of up to 128 tokens. A prompt and a second answer are longer, and others are a single token.
ROW = [(150, 20, 9), (23,), (1, 1, 1), (9, 3, 140)]
LR = 0.05
RUNS = {
    "eager": [("ddp", in_precision("fp32")), ("zero3", in_precision("bf16")), ("ddp", in_precision("fp16"))],
    "compiled": [("ddp", {"bf16": True, "torch_compile": True})],
}


def attention_errors():
    """Of the output and of each gradient, against one mask on the CPU. And the log."""
    found = {}
    with logged() as log:
        for head_size, key_heads, window in itertools.product((64, 128), (4, 2), (None, 40)):
            states = shared_prompts.projections(ROW, torch.bfloat16, head_size, key_heads)
            options = {"row": ROW, "sliding_window": window}
            on_device = [tensor.to(device()) for tensor in states]
            ours = shared_prompts.with_gradients(shared_prompts.attend_packed, on_device, **options)
            theirs = shared_prompts.with_gradients(shared_prompts.masked, states, **options)
            found[head_size, key_heads, window] = errors([tensor.cpu() for tensor in ours], theirs)
        return found, log()


def log_prob_errors():
    """Against the full logits in fp32. The vocabulary is odd, and the positions make two chunks."""
    sizes = {"vocabulary": 101} if IS_REHEARSAL else {"vocabulary": 50_257, "count": 2100}
    transforms, found = (LogitTransform(), LogitTransform(0.5, 3.0)), {}
    with logged() as log:
        for dtype, trained, transform in itertools.product(
            (torch.bfloat16, torch.float16), (("weight", "bias"), ()), transforms
        ):
            inputs = *output_layers.problem(device(), trained=trained, **sizes), transform
            ours = output_layers.with_gradients(output_layers.fused, *inputs, scale=1e-9, dtype=dtype)
            theirs = output_layers.with_gradients(output_layers.plain, *inputs, scale=1e-9)
            with torch.no_grad(), torch.autocast(device().type, dtype):
                ours.append(output_layers.fused(*inputs))
            found[dtype, trained, transform] = errors(ours, [*theirs, theirs[0]])
        return found, log()


@pytest.mark.parametrize(
    ("measure", "kernel"),
    [(attention_errors, "over shared prompts"), (log_prob_errors, "cross-entropy with no gradient")],
    ids=["shared-prompt", "log-probs"],
)
def test_a_preference_kernel_matches_fp32_forward_and_backward(measure, kernel):
    found, log = on_gpus(1, measure)
    assert {case: values for case, values in found.items() if not all(value < 0.02 for value in values)} == {}
    assert not failed_trials(log)
    assert IS_REHEARSAL or kernel in log


def tuned(folder, runs):
    allow_fp16()
    histories = []
    with logged() as log:
        for number, (layout, settings) in enumerate(runs):
            settings = PLAIN | {"num_train_epochs": 1, "learning_rate": LR} | settings
            histories.append(
                train_on(layout, wider_qwen(), pairs(10), output_dir=folder / str(number), **settings).history
            )
        return histories, log()


# A rehearsal compiles nothing.
@pytest.mark.parametrize("mode", ["eager"] if IS_REHEARSAL else RUNS)
def test_dpo_follows_plain_pytorch_on_the_cpu(mode, tmp_path):
    runs = RUNS[mode]
    histories, log = on_gpus(1, tuned, tmp_path, runs)
    expected = plain_preference_training(wider_qwen().eval(), wider_qwen().eval(), pairs(10), batch_size=4, lr=LR)
    for (_, settings), lines in zip(runs, histories, strict=True):
        assert_same_curve(lines, expected, 0.02 if any(settings.values()) else 1e-4)
    assert not failed_trials(log)
    assert "uncompiled" not in log
    assert IS_REHEARSAL or "over shared prompts" in log
