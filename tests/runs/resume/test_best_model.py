"""The best model, early stopping, and the limit on checkpoints."""

import pytest
import torch

import engines
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.runs import AUTO, Signal, assert_identical, history, saved_steps, train, train_here, weights

# Half of these rows are the training set's, so their loss falls at first and then rises as the model overfits.
EXTRAS = {"eval_data": tiny.rows(4) + tiny.rows(4, seed=1)}
OVERFITTING = {"max_steps": 30, "eval_steps": 1, "save_steps": 4, "learning_rate": 3e-2}


def losses(folder):
    return {line["step"]: line["eval_loss"] for line in history(folder) if "eval_loss" in line}


def best_step(folder):
    step = min(losses(folder), key=losses(folder).get)
    assert 1 < step < max(losses(folder)), "the test needs a run that first improves and then gets worse"
    return step


def test_the_limit_keeps_the_newest_checkpoints(tmp_path):
    train_here(tmp_path, save_total_limit=2)
    assert saved_steps(tmp_path) == [6, 8]


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_the_best_model_outlasts_the_limit_and_becomes_the_final_one(layout, tmp_path):
    settings = OVERFITTING | {"save_total_limit": 1, "load_best_model_at_end": True}
    metrics, _ = on_ranks(2, train, layout, tmp_path, settings, EXTRAS)
    best = best_step(tmp_path)
    assert saved_steps(tmp_path) == [best, 30]
    assert (metrics["best_step"], metrics["eval_loss"]) == (best, losses(tmp_path)[best])
    torch.testing.assert_close(weights(tmp_path), weights(tmp_path / f"checkpoint-{best}"), atol=0, rtol=0)


def test_the_best_metric_and_the_patience_carry_on_over_a_resume(tmp_path):
    settings = OVERFITTING | {"early_stopping_patience": 3, "load_best_model_at_end": True}
    metrics = train_here(tmp_path / "unbroken", extras=EXTRAS, **settings)
    best = best_step(tmp_path / "unbroken")
    assert metrics["step"] == best + 3 < 30
    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path / "resumed", extras=EXTRAS | {"callbacks": [Signal(best + 2)]}, **settings)
    elsewhere = {"resume_from_checkpoint": tmp_path / f"resumed/checkpoint-{best + 2}"}
    for folder, resume in (("elsewhere", elsewhere), ("resumed", AUTO)):
        train_here(tmp_path / folder, extras=EXTRAS, **settings, **resume)
        assert_identical(tmp_path / folder, tmp_path / "unbroken")
    more_patient = settings | AUTO | {"early_stopping_patience": 5, "resume_with_changes": True}
    assert train_here(tmp_path / "resumed", extras=EXTRAS, **more_patient)["step"] > metrics["step"]


@pytest.mark.parametrize(
    ("extras", "message"), [(None, "need validation data"), (EXTRAS, "no eval_f1, only eval_loss, eval_perplexity")]
)
def test_a_metric_that_the_run_will_not_have_is_refused_at_the_start(extras, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        train_here(tmp_path, extras=extras, metric_for_best_model="f1")
    assert not any(tmp_path.iterdir())
