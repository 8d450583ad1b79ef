"""A background save writes what a foreground save does, and keeps its guarantees."""

import json
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest

import engines
from engines.checkpoint import background
from engines.checkpoint.background import BackgroundSaver
from engines.checkpoint.saving import Saver
from engines.distributed import interrupts, world
from engines.errors import RankLost
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.storage.manifest import read_verified
from engines.system.memory import MemoryInfo
from tests.support import preferences, tiny
from tests.support.model_parallel import PIPELINE, TENSOR
from tests.support.ranks import Ranks, on_ranks
from tests.support.runs import AUTO, RUN, Signal, assert_identical, contents, saved_steps, status, train, train_here

BACKGROUND = {"save_in_background": True}


class Gate(engines.Callback):
    """Holds the writer back until step `opens_at` has changed the weights. It notes what happens, in order."""

    def __init__(self, opens_at):
        self.opens_at, self.is_open, self.seen = opens_at, threading.Event(), []

    def on_step(self, record, model):
        self.seen.append(record["step"])
        if record["step"] == self.opens_at:
            self.is_open.set()

    def on_save(self, checkpoint):
        assert (checkpoint / "checkpoint.json").exists()
        self.seen.append(checkpoint.name)


@contextmanager
def writer_held_until(step):
    gate, write = Gate(step), Saver.write

    def held(saver, snapshot):
        if threading.current_thread() is not threading.main_thread():
            assert gate.is_open.wait(60)
        return write(saver, snapshot)

    with mock.patch.object(Saver, "write", held):
        yield gate


def written(checkpoint):
    """The files, and the manifest without the flag, the folder and the time."""
    files = {str(path): content for path, content in contents(checkpoint).items()}
    record = json.loads(files.pop("checkpoint.json"))
    del record["settings"], record["checksum"], record["progress"]["seconds"]
    return files, record


def save_both_ways(folder):
    def clm(layout, model=lambda: "llama_tied", **own):
        return lambda settings, extras: train(layout, None, settings | own, extras, model())

    def dpo(settings, extras):
        preferences.train_on("zero1", "llama", preferences.pairs(8), extras, **RUN | settings)

    def adapted():
        return Adapted(engines.Pretrained(folder / "base"), Lora(r=128, lora_alpha=8))

    cases = {
        "zero3 with offload": clm("zero3_offload"),
        "zero2 in bf16": clm("zero2", bf16=True),
        "tensor": clm("ddp", **TENSOR),
        "pipeline": clm("ddp", **PIPELINE),
        "ddp with adapters and 8-bit state": clm("ddp", adapted, optim="adamw_8bit"),
        "zero1 with a reference file": dpo,
    }
    settings = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "max_shard_megabytes": 0.04}
    for name, run in cases.items():
        run(settings | {"output_dir": folder / name / "foreground"}, {})
        with writer_held_until(2) as gate:
            run(settings | BACKGROUND | {"output_dir": folder / name / "background"}, {"callbacks": [gate]})
        assert gate.seen == [1, 2, "checkpoint-1", "checkpoint-2"]
    return list(cases)


def test_on_every_layout_it_has_the_bytes_of_a_foreground_save_although_training_went_on(tmp_path):
    tiny.save_causal_lm(tmp_path / "base")
    for name in on_ranks(2, save_both_ways, tmp_path)[0]:
        assert written(tmp_path / name / "background/checkpoint-1") == written(
            tmp_path / name / "foreground/checkpoint-1"
        ), name


class Watcher(engines.Callback):
    """Waits in step 6 until checkpoint 4 appears, and counts the collectives on the loop's group."""

    def __init__(self, folder):
        self.folder, self.group, self.counts = folder, world.launched(60).group, {}

    def on_step(self, record, model):
        self.counts[record["step"]] = self.group._get_sequence_number_for_group()
        if record["step"] == 6:
            deadline = time.monotonic() + 60
            while not (self.folder / "checkpoint-4").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert self.group._get_sequence_number_for_group() == self.counts[6]


class FileSizeLimit(engines.Callback):
    def on_step(self, record, model):
        if os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def watch_and_then_fail(folder):
    watcher = Watcher(folder / "watched")
    with writer_held_until(6) as gate:
        train("ddp", folder / "watched", BACKGROUND | {"save_steps": 4, "max_steps": 7}, {"callbacks": [gate, watcher]})
    assert watcher.counts[6] - watcher.counts[5] == watcher.counts[3] - watcher.counts[2]
    try:
        # No second save is due, at which the error might come to light.
        settings = BACKGROUND | {"max_steps": 10**6, "save_steps": 0, "eval_steps": 1, "load_best_model_at_end": True}
        settings |= {"learning_rate": 0.0}
        train("ddp", folder / "failed", settings, {"callbacks": [FileSizeLimit()], "eval_data": tiny.rows(2)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_the_writers_publish_without_the_loop_and_an_error_of_one_ends_all_ranks(tmp_path):
    with Ranks(2, watch_and_then_fail, tmp_path) as ranks:
        errors = ranks.outcomes(timeout=90)
    assert all(isinstance(error, engines.TrainingFailed) and "File too large" in str(error) for error in errors), errors
    assert (saved_steps(tmp_path / "failed"), status(tmp_path / "failed")) == ([], "failed")
    assert not any(tmp_path.rglob(".incomplete-*"))


def lose_a_rank_in_one_writer(folder):
    ranks = world.launched(60)
    write = mock.Mock(side_effect=RankLost("lost a third rank.")) if ranks.rank else Saver.write
    with mock.patch.object(Saver, "write", write), pytest.raises(RankLost):
        train("ddp", folder, BACKGROUND | {"max_steps": 3})
    # An exit would close the connections too.
    return ranks.all_arrive(20)


def test_a_writer_that_loses_a_rank_releases_the_writers_that_wait_for_it(tmp_path):
    assert on_ranks(2, lose_a_rank_in_one_writer, tmp_path) == [True, True]


class Crash(engines.Callback):
    def on_step(self, record, model):
        if record["step"] == 3:
            raise OSError("the callback's disk is full")


def killed_in_flight(folder):
    with writer_held_until(None) as gate:
        train("ddp", folder, BACKGROUND | AUTO, {"callbacks": [gate, Signal(5, signal.SIGKILL)]})


def test_an_error_and_a_stop_wait_for_the_save_and_a_kill_loses_only_that_one(tmp_path):
    folder = tmp_path / "run"
    with writer_held_until(3) as gate, pytest.raises(OSError, match="disk is full"):
        train_here(folder, extras={"callbacks": [gate, Crash()]}, **BACKGROUND)
    assert saved_steps(folder) == [2]
    with Ranks(1, killed_in_flight, folder) as ranks:
        assert ranks.outcomes() == [None]
    assert saved_steps(folder) == [2]
    with writer_held_until(5) as gate, pytest.raises(engines.TrainingStopped) as stop:
        train_here(folder, extras={"callbacks": [gate, Signal(5)]}, **BACKGROUND | AUTO)
    assert (gate.seen, stop.value.checkpoint.name) == ([3, 4, 5, "checkpoint-4", "checkpoint-5"], "checkpoint-5")
    train_here(folder, **BACKGROUND | AUTO)
    train_here(tmp_path / "unbroken")
    assert_identical(folder, tmp_path / "unbroken")
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    assert [event["step"] for event in events if event["event"] == "step"] == list(range(1, 9))
    assert [event["step"] for event in events if event["event"] == "checkpoint"] == [2, 4, 5, 6, 8]


def test_the_best_model_is_loaded_from_a_save_that_was_still_in_flight_at_the_last_step(tmp_path):
    """The loss falls, so the first evaluation has the highest."""
    settings = {"max_steps": 3, "save_steps": 0, "eval_steps": 2, "load_best_model_at_end": True}
    settings |= {"greater_is_better": True}
    extras = {"eval_data": tiny.rows(10)}
    with writer_held_until(3) as gate:
        metrics = train_here(tmp_path / "background", extras=extras | {"callbacks": [gate]}, **settings | BACKGROUND)
    train_here(tmp_path / "foreground", extras=extras, **settings)
    assert metrics["best_step"] == 2
    assert_identical(tmp_path / "background", tmp_path / "foreground")


class Tokenizer:
    saves = 0

    def save_pretrained(self, folder):
        self.saves += 1
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")


def test_a_stall_neither_serialises_the_tokenizer_nor_allocates_for_a_timed_save(tmp_path):
    tokenizer, saves = Tokenizer(), []
    settings = BACKGROUND | {"max_steps": 3, "save_steps": 1, "save_only_model": True, "save_minutes": 1e-9}
    start = BackgroundSaver.start

    def watched(saver, state, **options):
        before = tokenizer.saves
        with mock.patch("mmap.mmap", side_effect=AssertionError):
            start(saver, state, **options)
        saves.append(tokenizer.saves - before)

    with mock.patch.object(BackgroundSaver, "start", watched), mock.patch.object(background, "_SPARE_BYTES", 4096):
        train_here(tmp_path, extras={"tokenizer": tokenizer}, **settings)
    assert saves == [0, 0]
    saved = read_verified(tmp_path / "checkpoint-1", world.one_device())
    assert saved.optimizer
    assert "additional_chat_templates/tools.jinja" in saved.files


def test_the_deadline_leaves_time_for_the_save_in_flight():
    watcher = interrupts.Interrupts(engines.Settings(time_limit_minutes=5), world.one_device())
    watcher.saved(100, is_complete=True)
    assert not watcher.poll().stop_signal
    watcher.began_saving(is_complete=True)
    assert watcher.poll().stop_signal == interrupts.DEADLINE_SIGNAL


def test_a_host_with_no_room_for_the_copy_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr("engines.checkpoint.background.memory_info", lambda _: MemoryInfo(1000, 1000))
    with pytest.raises(engines.UsageError, match=r"--save_in_background needs .* leave the flag out"):
        train_here(tmp_path, **BACKGROUND)
    assert not (tmp_path / "metrics.jsonl").exists()
