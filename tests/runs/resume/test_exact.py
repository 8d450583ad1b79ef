"""On the same layout, a resumed run is the unbroken run, to the last bit."""

import pytest
import torch

import engines
from tests.support import tiny
from tests.support.layouts import LAYOUTS
from tests.support.ranks import on_ranks
from tests.support.runs import AUTO, Signal, assert_identical, history, status, train, train_here


def stop_after(step, layout, folder, settings):
    extras = {"eval_data": tiny.rows(3, seed=1)}
    if step is None:
        return train(layout, folder, settings | AUTO, extras, "gpt2_dropout")
    with pytest.raises(engines.TrainingStopped):
        train(layout, folder, settings | AUTO, extras | {"callbacks": [Signal(step)]}, "gpt2_dropout")
    return None


def check(ranks, layout, folder, stops, **settings):
    settings |= {"eval_steps": 3}
    (unbroken, *_) = on_ranks(ranks, stop_after, None, layout, folder / "unbroken", settings)
    for step in (*stops, None):
        (resumed, *_) = on_ranks(ranks, stop_after, step, layout, folder / "resumed", settings)
    assert_identical(folder / "resumed", folder / "unbroken")
    for name in ("train_loss", "train_tokens", "eval_loss", "epoch"):
        assert resumed[name] == unbroken[name]


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "zero0"])
def test_a_resume_with_dropout_is_bit_identical(layout, tmp_path):
    """Step 3 ends an epoch and is due an evaluation; step 5 is inside an epoch."""
    check(2, layout, tmp_path, [3, 5])


def test_a_run_stopped_after_every_step_is_bit_identical(tmp_path):
    check(1, "ddp", tmp_path, range(1, 9))


@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3"])
def test_a_resume_in_bf16_is_bit_identical(layout, tmp_path):
    check(2, layout, tmp_path, [4], bf16=True)


@pytest.mark.parametrize("layout", ["ddp", "zero2"])
def test_8_bit_adamw_resumes_on_its_own_layout(layout, tmp_path):
    check(2, layout, tmp_path, [4], optim="adamw_8bit")


def test_a_resume_on_three_ranks_with_data_workers_is_bit_identical(tmp_path):
    """With more than two ranks, the order in which gradients are all-reduced shows in the last bits."""
    check(3, "ddp", tmp_path, [4], dataloader_num_workers=1)


def test_a_callers_optimizer_and_scheduler_carry_on(tmp_path):
    extras = {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1e-2, momentum=0.9),
        "scheduler": lambda optimizer, _: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
    }
    train_here(tmp_path / "unbroken", extras=extras)
    train_here(tmp_path / "resumed", extras=extras, resume_from_checkpoint=tmp_path / "unbroken/checkpoint-4")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")


def test_going_back_to_an_earlier_checkpoint_holds_each_step_once_and_loses_nothing(tmp_path):
    train_here(tmp_path)
    before = history(tmp_path)
    train_here(tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert history(tmp_path) == before
    assert status(tmp_path) == "finished"
    aside = {path.name for path in tmp_path.glob("set-aside/*/*")}
    assert aside == {"checkpoint-6", "checkpoint-8", "model.safetensors", "all_results.json"}


class Watched:
    """A dataset of a billion rows that notes which are read."""

    def __init__(self):
        self.rows, self.read = tiny.rows(7), set()

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.read.add(index)
        return self.rows[index % 7]


def test_a_resume_reads_no_example_that_was_consumed(tmp_path):
    first, second = Watched(), Watched()
    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path, rows=first, extras={"callbacks": [Signal(5)]}, save_steps=0)
    train_here(tmp_path, rows=second, save_steps=0, **AUTO)
    # Three steps remain. The checkpoint holds a digest of the first of them, by which a resume knows the data.
    assert len(second.read) == 3 * 4
    assert len(first.read - second.read) == 5 * 4
