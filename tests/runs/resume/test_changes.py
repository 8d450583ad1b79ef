"""`resume_with_changes` lets through what it names, and nothing else."""

import shutil

import pytest

import engines
from tests.support import tiny
from tests.support.runs import AUTO, contents, train_here


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    train_here(folder := tmp_path_factory.mktemp("run"), max_steps=2)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "names", "last_step"),
    [
        ({"max_steps": 3}, "max_steps", 3),
        ({"max_steps": -1, "num_train_epochs": 1}, ["num_train_epochs"], 3),
        ({"max_steps": 2, "learning_rate": 0.5}, ["learning_rate"], 2),
        ({"max_steps": 3, "optim": "sgd"}, ["max_steps", "optim"], 3),
        ({"max_steps": 3, "rows": tiny.rows(11)}, ["max_steps", "train_file"], 3),
    ],
)
def test_a_named_change_is_let_through(change, names, last_step, finished, caplog):
    assert train_here(finished, resume_with_changes=names, **change, **AUTO)["step"] == last_step
    assert "Resuming although" in caplog.text


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"seed": 1}, r"run: seed was 42 and is now 1\. .* --resume_with_changes max_steps seed\.$"),
        ({"rows": tiny.rows(10, seed=1)}, r"run: the training data changed\. .* max_steps data\.$"),
        ({"model": "llama"}, r"run: the model's parameter count was .* max_steps model\.$"),
    ],
)
def test_any_other_change_is_refused_with_the_name_that_allows_it(change, refusal, finished):
    before = contents(finished)
    with pytest.raises(engines.UsageError, match=refusal):
        train_here(finished, max_steps=3, resume_with_changes=["max_steps"], **change, **AUTO)
    assert contents(finished) == before


def test_a_mistyped_name_is_refused(finished):
    with pytest.raises(engines.UsageError, match=r"nothing called 'max_step'\. Did you mean max_steps\?"):
        train_here(finished, resume_with_changes=["max_step"], **AUTO)
