"""How a layout scales and rounds a 16-bit gradient must not show in the result."""

import pytest

from tests.support import tiny
from tests.support.layouts import train_on
from tests.support.parity import PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, loss_of_each_example


def with_a_counted_loss(layout, folder, bf16):
    extras = {"loss_fn": loss_of_each_example}
    return train_on(layout, "llama", tiny.rows(10), extras, output_dir=folder, **PLAIN | {"bf16": bf16}).history


def test_zero1_in_bf16_divides_the_full_gradient_by_a_callers_count(tmp_path):
    (expected,) = on_ranks(1, with_a_counted_loss, "ddp", tmp_path / "plain", False)
    history, _ = on_ranks(2, with_a_counted_loss, "zero1", tmp_path / "zero1", True)
    assert_same_curve(history, expected, 0.02)


def gradients_of_the_logits(layout, folder):
    """In one step of fp16, which a CPU with no instructions for it computes too, slowly."""
    from deepspeed.accelerator import get_accelerator

    from engines.config import precision

    precision.has_fp16 = lambda device: True
    get_accelerator().is_fp16_supported = lambda: True
    seen = []

    def mean_logit(outputs, labels, model):
        outputs.logits.register_hook(lambda gradient: seen.append(gradient.max().item()))
        return outputs.logits.float().mean()

    settings = PLAIN | {"fp16": True, "max_steps": 1}
    train_on(layout, "llama", tiny.rows(3)[2:] * 4, {"loss_fn": mean_logit}, output_dir=folder, **settings)
    return seen


@pytest.mark.parametrize("layout", ["zero2", "zero3"])
def test_fp16s_backward_pass_is_no_nearer_to_overflow_on_more_ranks(layout, tmp_path):
    for seen in on_ranks(2, gradients_of_the_logits, layout, tmp_path):
        assert seen == [pytest.approx(2**16 / (4 * 9 * tiny.VOCABULARY), rel=1e-3)]


def in_bf16(folder, settings):
    settings = PLAIN | {"bf16": True, "max_steps": 2, "per_device_train_batch_size": 1} | settings
    return train_on("ddp", "llama", tiny.rows(10), output_dir=folder, **settings).history


def test_a_pipeline_in_bf16_rounds_as_one_device_does(tmp_path):
    (expected,) = on_ranks(1, in_bf16, tmp_path / "one", {})
    history, _ = on_ranks(2, in_bf16, tmp_path / "two", {"pipeline_parallel_size": 2})
    assert_same_curve(history[:1], expected[:1], 1e-6)
