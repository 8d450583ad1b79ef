"""`auto` takes the newest sound checkpoint, so one command line can be requeued for ever."""

import os
import shutil

import pytest

import engines
from tests.checkpoints.runs import AUTO, Signal, assert_identical, contents, saved_steps, train, train_here
from tests.ranks import on_ranks


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train_here(folder / "unbroken")
    with pytest.raises(engines.TrainingStopped):
        train_here(folder / "stopped", extras={"callbacks": [Signal(6)]})
    return folder


@pytest.fixture
def stopped(runs, tmp_path):
    """A run with the checkpoints of steps 2, 4 and 6."""
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, os.remove])
@pytest.mark.parametrize(
    "file", ["model.safetensors", "optimizer/rank00000-00000.safetensors", "checkpoint.json", "config.json"]
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_resumed(damage, file, stopped, runs, caplog):
    damage(stopped / "checkpoint-6" / file)
    damaged = contents(stopped / "checkpoint-6")
    train_here(stopped, **AUTO)
    assert_identical(stopped, runs / "unbroken")
    assert file in caplog.text
    assert "Falling back to checkpoint-4" in caplog.text
    assert [contents(path) for path in stopped.glob("set-aside/*/checkpoint-6")] == [damaged]


def test_damage_that_one_rank_finds_sends_all_ranks_back(stopped):
    for step, file in ((6, "config.json"), (4, "generation_config.json")):
        flip_a_bit(stopped / f"checkpoint-{step}" / file)
    on_ranks(2, train, "zero2", stopped, AUTO)
    assert {path.name for path in stopped.glob("set-aside/*/*")} == {"checkpoint-4", "checkpoint-6"}
    assert saved_steps(stopped) == [2, 4, 6, 8]


def test_a_damaged_checkpoint_that_is_named_is_an_error(stopped):
    flip_a_bit(stopped / "checkpoint-6/model.safetensors")
    with pytest.raises(engines.UsageError, match=r"model\.safetensors does not match its checksum"):
        train_here(stopped, resume_from_checkpoint=stopped / "checkpoint-6")


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_afresh(stopped):
    for path in stopped.glob("checkpoint-*/model.safetensors"):
        truncate(path)
    before = contents(stopped)
    with pytest.raises(engines.UsageError, match=r"every checkpoint .* is damaged"):
        train_here(stopped, **AUTO)
    assert contents(stopped) == before


def test_a_torn_last_line_of_the_metrics_is_dropped(stopped, runs):
    with (stopped / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 7, "lo')
    train_here(stopped, **AUTO)
    assert_identical(stopped, runs / "unbroken")


def test_auto_starts_afresh_where_there_never_was_a_checkpoint(stopped, runs, tmp_path):
    for path in stopped.glob("checkpoint-*"):
        shutil.rmtree(path)
    for folder in (stopped, tmp_path / "new"):
        train_here(folder, **AUTO)
        assert_identical(folder, runs / "unbroken")


@pytest.mark.parametrize("save_steps", [2, 0])
def test_auto_does_nothing_to_a_finished_run(save_steps, tmp_path):
    figures = train_here(tmp_path, save_steps=save_steps, **AUTO)
    before = contents(tmp_path)
    assert train_here(tmp_path, save_steps=save_steps, **AUTO) == figures
    assert contents(tmp_path) == before


def test_a_folder_that_holds_another_run_is_left_alone(stopped):
    before = contents(stopped)
    with pytest.raises(engines.UsageError, match=r"holds another run.*--resume_from_checkpoint auto"):
        train_here(stopped)
    assert contents(stopped) == before


@pytest.mark.parametrize("name", ["config.json", "run.json", "all_results.json"])
def test_a_users_own_file_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("[]")
    with pytest.raises(engines.UsageError, match=f"holds another run \\({name}"):
        train_here(tmp_path, **AUTO)
