"""Flags that decide which steps a run takes, when it ends, and how it evaluates."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import engines
from tests.support import tiny
from tests.support.layouts import train_on
from tests.support.parity import LR, PLAIN
from tests.support.reference import assert_same_curve, plain_training, sgd
from tests.support.runs import history

X = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 2, 1, 1, 0, 2, 2])
PAIRS = list(zip(X, Y, strict=True))


def test_dataloader_drop_last_leaves_out_the_short_step_of_each_epoch(tmp_path):
    result = train_on("ddp", "llama", tiny.rows(10), output_dir=tmp_path, dataloader_drop_last=True, **PLAIN)
    expected = plain_training(tiny.causal_lm(), tiny.rows(10)[:8], batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(result.history, expected)


class Steps(engines.Callback):
    done = 0

    def on_step(self, record, model):
        self.done = record["step"]


def test_max_skipped_steps_counts_only_steps_in_a_row(tmp_path):
    model, steps, skipped = torch.nn.Linear(5, 3), Steps(), [2, 3, 5, 6, 7]
    model.bias.register_hook(lambda gradient: gradient * torch.nan if steps.done + 1 in skipped else gradient)
    settings = engines.Settings(output_dir=tmp_path, bf16=False, max_steps=10, max_skipped_steps=3)
    with pytest.raises(engines.TrainingFailed, match="3 steps in a row"):
        engines.train(model, PAIRS, settings, callbacks=[steps])
    assert [line["step"] for line in history(tmp_path) if line.get("skipped")] == skipped
    assert history(tmp_path)[-1]["step"] == 7


@pytest.mark.parametrize(("threshold", "last_step"), [(0, 6), (0.5, 4)])
def test_a_gain_below_early_stopping_threshold_is_the_best_but_does_not_renew_the_patience(
    threshold, last_step, tmp_path
):
    scores, steps = {0: 0, 1: 1, 2: 2, 3: 2.1, 4: 2.2, 5: 0, 6: 0, 7: 9, 8: 9}, Steps()
    stopping = {"metric_for_best_model": "score", "early_stopping_patience": 2, "early_stopping_threshold": threshold}
    result = engines.train(
        torch.nn.Linear(5, 3),
        PAIRS,
        engines.Settings(output_dir=tmp_path, bf16=False, max_steps=8, eval_steps=1, **stopping),
        eval_data=PAIRS,
        callbacks=[steps],
        compute_metrics=lambda _: {"score": scores[steps.done]},
    )
    assert (result.metrics["step"], result.metrics["best_step"]) == (last_step, 4)


def test_per_device_eval_batch_size_limits_evaluation_alone_and_leaves_its_loss_as_it_is(tmp_path):
    model, sizes = torch.nn.Linear(5, 3), {"training": [], "evaluation": []}
    model.register_forward_pre_hook(
        lambda module, inputs: sizes["training" if module.training else "evaluation"].append(len(inputs[0]))
    )
    settings = engines.Settings(output_dir=tmp_path, bf16=False, max_steps=1, per_device_eval_batch_size=3)
    result = engines.train(model, PAIRS, settings, eval_data=PAIRS)
    assert (max(sizes["training"]), max(sizes["evaluation"])) == (7, 3)
    assert result.metrics["eval_loss"] == pytest.approx(cross_entropy(model(X), Y).item(), rel=1e-6)
