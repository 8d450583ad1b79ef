"""Signals and clocks make the ranks agree, save and stop."""

import signal
import time

import pytest

import engines
from tests import tiny
from tests.checkpoints.runs import AUTO, Signal, assert_identical, history, saved_steps, status, train, train_here
from tests.ranks import Ranks


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("receiver", [0, 1, None], ids=["rank0", "rank1", "all"])
def test_a_signal_to_any_rank_saves_and_stops_them_all(number, receiver, tmp_path):
    with Ranks(2, train, "zero2", tmp_path, None, {"callbacks": [Signal(3, number, receiver)]}) as ranks:
        stops = ranks.outcomes()
    assert [(stop.signal, stop.checkpoint) for stop in stops] == [(number, tmp_path / "checkpoint-3")] * 2
    assert (saved_steps(tmp_path), status(tmp_path)) == ([2, 3], "stopped")


def test_the_callers_signal_handlers_are_put_back(tmp_path):
    def own(number, frame):
        raise AssertionError("the run should have taken this signal")

    before = signal.signal(signal.SIGUSR1, own)
    try:
        with pytest.raises(engines.TrainingStopped):
            train_here(tmp_path, extras={"callbacks": [Signal(1, signal.SIGUSR1)]})
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


class SignalsWhenRead(list):
    def __getitem__(self, index):
        if index == 40:
            signal.raise_signal(signal.SIGTERM)
        return super().__getitem__(index)


def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_it_up(tmp_path):
    rows = tiny.rows(300, seed=1)
    train_here(tmp_path / "unbroken", extras={"eval_data": rows}, eval_steps=5)
    with pytest.raises(engines.TrainingStopped, match="after step 5"):
        train_here(tmp_path / "resumed", extras={"eval_data": SignalsWhenRead(rows)}, eval_steps=5)
    assert not any("eval_loss" in line for line in history(tmp_path / "resumed"))
    train_here(tmp_path / "resumed", extras={"eval_data": rows}, eval_steps=5, **AUTO)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize("source", ["flag", "slurm"])
def test_a_run_saves_and_stops_for_its_deadline(source, tmp_path, monkeypatch):
    train_here(tmp_path / "warm", max_steps=1)
    if source == "slurm":
        # A minute is kept in hand for Slurm.
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 60 + 4))
    limit = {"time_limit_minutes": 4 / 60} if source == "flag" else {}
    with pytest.raises(engines.TrainingStopped, match="stopped by its time limit") as caught:
        train_here(tmp_path / "run", max_steps=10**6, save_steps=0, **limit)
    assert saved_steps(tmp_path / "run") == [history(tmp_path / "run")[-1]["step"]]
    assert caught.value.signal == signal.SIGALRM


class Saves(engines.Callback):
    def __init__(self):
        self.seen = []

    def on_save(self, checkpoint):
        self.seen.append(saved_steps(checkpoint.parent))


def test_a_checkpoint_saved_by_the_clock_lasts_until_the_next(tmp_path):
    saves = Saves()
    train_here(tmp_path, extras={"callbacks": [saves]}, max_steps=5, save_steps=3, save_minutes=1e-9)
    assert saves.seen == [[1], [2], [3], [3, 4], [3, 5]]


def test_weights_only_checkpoints_are_refused_for_a_resume_but_a_stop_saves_everything(tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(engines.TrainingStopped):
        train_here(folder, extras={"callbacks": [Signal(4)]}, save_only_model=True)
    assert [(folder / f"checkpoint-{step}/optimizer").exists() for step in (2, 4)] == [False, True]
    with pytest.raises(engines.UsageError, match="holds weights only"):
        train_here(folder, resume_from_checkpoint=folder / "checkpoint-2")
    train_here(folder, save_only_model=True, **AUTO)
    train_here(tmp_path / "unbroken")
    assert_identical(folder, tmp_path / "unbroken")
