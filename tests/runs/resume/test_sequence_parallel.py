"""A checkpoint resumes with any number of sequence slices, and with the same number to the last bit."""

import pytest

from tests.support import tiny
from tests.support.model_parallel import SEQUENCE
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import assert_identical, history, train, weights

SHORT = {"max_steps": 3, "save_steps": 2}


def resume_with_other_slices(folder):
    """A replica of two ranks takes four examples a step, and two replicas would take eight."""
    settings = SHORT | {"global_batch_size": None, "per_device_train_batch_size": 4}
    validation = {"eval_data": tiny.rows(5, seed=1)}
    return [
        train("zero2", folder / "sliced", settings | SEQUENCE, validation),
        train(
            "ddp", folder / "whole", settings | {"resume_from_checkpoint": folder / "sliced/checkpoint-2"}, validation
        ),
    ]


def test_other_slices_keep_the_global_batch_the_curve_and_the_evaluation(tmp_path):
    (sliced, whole), _ = on_ranks(2, resume_with_other_slices, tmp_path)
    assert_same_curve(history(tmp_path / "whole"), history(tmp_path / "sliced"))
    assert_same_weights(weights(tmp_path / "whole"), weights(tmp_path / "sliced"))
    assert sliced["eval_samples"] == 5
    assert sliced["eval_loss"] == pytest.approx(whole["eval_loss"], rel=1e-5)
    tokens = [[line.get("tokens") for line in history(tmp_path / name)] for name in ("sliced", "whole")]
    assert tokens[0] == tokens[1]


def resume_with_dropout_in_8_bits(folder):
    settings = SHORT | {"optim": "adamw_8bit"}
    train("ddp", folder / "unbroken", settings | SEQUENCE, model="gpt2_dropout")
    settings["resume_from_checkpoint"] = folder / "unbroken/checkpoint-2"
    train("ddp", folder / "resumed", settings | SEQUENCE, model="gpt2_dropout")
    # Slices move no tensor, so even a state that cannot be resharded resumes without them.
    train("ddp", folder / "whole", settings, model="gpt2_dropout")


def test_dropout_and_an_8_bit_optimizer_resume_exactly(tmp_path):
    on_ranks(2, resume_with_dropout_in_8_bits, tmp_path)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")
