"""Signals and clocks make the ranks agree, save and stop."""

import fcntl
import os
import signal
import termios
import time

import pytest

import engines
from tests.support import tiny
from tests.support.ranks import Ranks
from tests.support.runs import AUTO, Signal, assert_identical, history, saved_steps, status, train, train_here


@pytest.mark.parametrize(
    ("number", "receiver"),
    [(signal.SIGTERM, 1), (signal.SIGTERM, None), (signal.SIGUSR1, 0), (signal.SIGINT, 1), (signal.SIGINT, None)],
)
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


class Crash(engines.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, record, model):
        if record["step"] == self.step and os.environ.get("RANK", "0") == "0":
            raise OSError("the callback's disk is full")


def test_auto_goes_back_past_weights_only_checkpoints_to_a_complete_one_that_outlasts_the_limit(tmp_path):
    folder, settings = tmp_path / "run", AUTO | {"save_only_model": True, "save_total_limit": 1}
    for ending, error in ((Signal(3), engines.TrainingStopped), (Crash(7), OSError)):
        with pytest.raises(error):
            train_here(folder, extras={"callbacks": [ending]}, **settings)
    assert saved_steps(folder) == [3, 6]
    train_here(folder, **settings)
    train_here(tmp_path / "unbroken")
    assert_identical(folder, tmp_path / "unbroken")


@pytest.mark.parametrize("again", ["auto", "the same command"])
def test_a_branch_that_dies_before_its_first_save_starts_from_the_same_checkpoint(again, tmp_path):
    train_here(tmp_path / "trunk")
    branching = {"resume_from_checkpoint": tmp_path / "trunk/checkpoint-4"}
    with pytest.raises(OSError, match="disk is full"):
        train_here(tmp_path / "branch", extras={"callbacks": [Crash(5)]}, **branching)
    saves = Saves()
    train_here(tmp_path / "branch", extras={"callbacks": [saves]}, **(AUTO if again == "auto" else branching))
    assert saves.seen == [[6], [6, 8]]
    assert_identical(tmp_path / "branch", tmp_path / "trunk")


def test_a_callback_that_fails_on_one_rank_ends_all_with_the_cause(tmp_path):
    with Ranks(2, train, "zero2", tmp_path, None, {"callbacks": [Crash(3)]}) as ranks:
        assert all("the callback's disk is full" in str(error) for error in ranks.outcomes(timeout=60))


def test_a_deadline_that_has_passed_still_lets_each_job_take_a_step(tmp_path):
    for step in (1, 2):
        with pytest.raises(engines.TrainingStopped, match=f"time limit after step {step}"):
            train_here(tmp_path, time_limit_minutes=1e-9, **AUTO)


def test_a_run_goes_on_when_a_save_is_faster_than_it_was_guessed_to_be(tmp_path, monkeypatch):
    monkeypatch.setattr("engines.distributed.interrupts._ASSUMED_SAVE_BYTES_PER_SECOND", 1)
    assert train_here(tmp_path, time_limit_minutes=60, save_steps=0)["step"] == 8
    assert saved_steps(tmp_path) == [1]


def with_no_reader(folder):
    """As when Ctrl-C has killed the `tee` that the output went to."""
    reading, writing = os.pipe()
    os.close(reading)
    for descriptor in (1, 2):
        os.dup2(writing, descriptor)
    try:
        train("ddp", folder, {"logging_steps": 1}, {"callbacks": [Signal(3, signal.SIGINT)]})
    finally:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class HangUp(engines.Callback):
    """Closes the terminal after step 3, for which the kernel sends SIGHUP, and goes on printing."""

    def __init__(self, terminal):
        self.terminal = terminal

    def on_step(self, record, model):
        if record["step"] == 3:
            os.close(self.terminal)
            time.sleep(0.1)
        print(record, flush=True)


def in_a_terminal_that_closes(folder):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    os.setsid()
    terminal, own_end = os.openpty()
    fcntl.ioctl(own_end, termios.TIOCSCTTY, 0)
    for descriptor in (1, 2):
        os.dup2(own_end, descriptor)
    train("ddp", folder, None, {"callbacks": [HangUp(terminal)]})


def test_a_closed_terminal_saves_and_stops_the_run(tmp_path):
    with Ranks(1, in_a_terminal_that_closes, tmp_path) as ranks:
        (stop,) = ranks.outcomes()
    assert (stop.signal, saved_steps(tmp_path), status(tmp_path)) == (signal.SIGHUP, [2, 3], "stopped")


def test_sighup_stays_ignored_under_nohup(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train_here(tmp_path, extras={"callbacks": [Signal(1, signal.SIGHUP)]}, max_steps=2)["step"] == 2
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_stop_is_saved_although_nobody_reads_the_output(tmp_path):
    with Ranks(1, with_no_reader, tmp_path) as ranks:
        ranks.outcomes()
    assert (saved_steps(tmp_path), status(tmp_path)) == ([2, 3], "stopped")
