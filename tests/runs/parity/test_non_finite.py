"""A step that is not finite on one rank is skipped on all."""

import pytest
import torch

import engines
from tests.support import tiny
from tests.support.layouts import LAYOUTS, train_on
from tests.support.parity import PLAIN
from tests.support.ranks import Ranks, on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training
from tests.support.runs import Signal, history, saved_steps, status, train_here

POISON = 260
ADAM = {"optim": "adamw", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1.0, "num_train_epochs": 1}


def poisoned(layout, folder, kind, settings):
    """Example 5, in the second step, has a token that spoils the loss, or only the gradient."""

    def loss_fn(outputs, labels, model):
        logits = outputs.logits[:, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
        if (labels == POISON).any():
            return loss + (torch.inf if kind == "loss" else (logits.sum() * 0).sqrt())
        return loss

    rows = tiny.rows(12)
    rows[5]["labels"][-1] = POISON
    result = train_on(layout, "llama", rows, {"loss_fn": loss_fn}, output_dir=folder, **PLAIN | ADAM | settings)
    return result.history, result.model.state_dict()


@pytest.mark.parametrize(
    ("layout", "kind", "bf16"),
    [
        *((layout, "gradient", bf16) for layout in LAYOUTS if layout != "zero0" for bf16 in (False, True)),
        *((layout, "loss", False) for layout in ("ddp", "zero2", "zero3")),
    ],
)
def test_a_skipped_step_leaves_weights_and_optimizer_state_as_if_it_had_not_been(layout, kind, bf16, tmp_path):
    model, rows = tiny.causal_lm(), tiny.rows(12)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4, weight_decay=0)
    rest = rows[:4] + rows[8:]
    expected = plain_training(model, rest, batch_size=4, epochs=1, make_optimizer=lambda _: adamw, max_norm=1.0)
    for (first, skipped, third), weights in on_ranks(2, poisoned, layout, tmp_path, kind, {"bf16": bf16}):
        assert (skipped["skipped"], skipped["grad_norm"]) == (True, None)
        assert_same_curve([first, third], expected, 0.02 if bf16 else 1e-5)
        if not bf16:
            assert_same_weights(weights, model.state_dict())


def diverging(folder):
    train_on("zero2", "llama", tiny.rows(4), output_dir=folder, **PLAIN | {"learning_rate": 1e30, "max_steps": 50})


def test_several_skipped_steps_in_a_row_stop_the_run_with_a_message(tmp_path):
    with Ranks(2, diverging, tmp_path) as ranks:
        errors = ranks.outcomes()
    assert all(isinstance(error, engines.TrainingFailed) and "5 steps in a row" in str(error) for error in errors)
    assert [line.get("skipped") for line in history(tmp_path)[-6:]] == [None, *[True] * 5]
    assert (status(tmp_path), saved_steps(tmp_path)) == ("failed", [])


class SpoilsGradients(engines.Callback):
    def __init__(self, steps):
        self.steps, self.hook = steps, None

    def on_step(self, record, model):
        if self.hook:
            self.hook.remove()
        if record["step"] + 1 in self.steps:
            self.hook = next(model.parameters()).register_hook(lambda gradient: gradient * torch.nan)


@pytest.mark.parametrize(
    ("stop", "error", "kept"), [(None, engines.TrainingFailed, [2]), (5, engines.TrainingStopped, [2, 5])]
)
def test_skipped_steps_never_push_out_the_last_checkpoint_from_before_them(stop, error, kept, tmp_path):
    callbacks = [SpoilsGradients(range(3, 9)), Signal(stop)]
    with pytest.raises(error):
        train_here(tmp_path, extras={"callbacks": callbacks}, save_steps=1, save_total_limit=1)
    assert saved_steps(tmp_path) == kept


def test_a_save_that_falls_on_a_skipped_step_is_made_at_the_next_good_one(tmp_path):
    train_here(tmp_path, extras={"callbacks": [SpoilsGradients([3, 4])]}, save_steps=3)
    assert saved_steps(tmp_path) == [5, 6, 8]
