"""`auto` takes the newest valid checkpoint, so one command line can be requeued for ever."""

import json
import os
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

import engines
from engines.storage.manifest import DamagedCheckpoint, Manifest, checksum_of
from finetune import cli
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.runs import (
    AUTO,
    Signal,
    assert_identical,
    contents,
    flip_a_bit,
    history,
    saved_steps,
    train,
    train_here,
    truncate,
    weights,
)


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


def test_a_flipped_bit_anywhere_in_a_manifest_is_damage(stopped):
    path = stopped / "checkpoint-6/checkpoint.json"
    content, valid = path.read_bytes(), Manifest.read(path.parent)
    flips = [(content.index(b"2"), bit) for bit in range(8)]
    flips += [(place, place % 8) for place in range(0, len(content), 23)]
    for place, bit in flips:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
        # 1e-08 and 1E-08 are one number.
        with suppress(DamagedCheckpoint):
            assert Manifest.read(path.parent) == valid


def test_a_flipped_format_version_falls_back_and_a_newer_one_asks_for_an_upgrade(stopped, runs, caplog):
    path = stopped / "checkpoint-6/checkpoint.json"
    record = json.loads(path.read_text()) | {"format_version": 4}
    checksum = record.pop("checksum")
    path.write_text(json.dumps(record | {"checksum": checksum_of(record)}))
    with pytest.raises(engines.UsageError, match=r"format version 4.*Upgrade"):
        train_here(stopped, **AUTO)
    path.write_text(json.dumps(record | {"checksum": checksum}))
    train_here(stopped, **AUTO)
    assert "Falling back to checkpoint-4" in caplog.text
    assert_identical(stopped, runs / "unbroken")


def add_unlisted_files(checkpoint):
    """Each would be preferred to the checkpoint's shards, or be read beside them."""
    zeros = {name: torch.zeros_like(tensor) for name, tensor in weights(checkpoint).items()}
    for name in ("model", "adapter_model", "optimizer/rank00001-00000"):
        save_file(zeros, checkpoint / f"{name}.safetensors")
    (checkpoint / "adapter_config.json").write_text('{"base_model_name_or_path": "/nowhere"}')
    (checkpoint / "chat_template.jinja").write_text("stray")


def test_no_reader_of_a_checkpoint_takes_a_file_that_its_manifest_does_not_list(tmp_path, caplog):
    settings = {"max_shard_megabytes": 0.02, "max_steps": 4}
    # The loss falls, so the first evaluation stays the best.
    settings |= {"eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    rows, run = tiny.rows(10), tmp_path / "run"
    metrics = train_here(tmp_path / "unbroken", extras={"eval_data": rows}, **settings)
    assert metrics["best_step"] == 2
    with pytest.raises(engines.TrainingStopped):
        train_here(run, extras={"eval_data": rows, "callbacks": [Signal(3)]}, **settings)
    for step in (2, 3):
        add_unlisted_files(run / f"checkpoint-{step}")
    train_here(run, extras={"eval_data": rows}, **settings, **AUTO)
    assert_identical(run, tmp_path / "unbroken")
    assert "own: adapter_config.json, adapter_model.safetensors, chat_template.jinja, model.s" in caplog.text

    scores = engines.evaluate(engines.Pretrained(run / "checkpoint-2"), rows, engines.Settings(bf16=False))
    assert scores["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-5)
    assert cli.main(["export", str(run / "checkpoint-2"), "--output_dir", str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(run), atol=0, rtol=0)
    assert not [*tmp_path.glob("out/adapter*"), *tmp_path.glob("out/chat_template*")]


def test_a_damaged_checkpoint_that_is_named_as_a_model_is_refused(stopped):
    flip_a_bit(stopped / "checkpoint-6/model.safetensors")
    with pytest.raises(engines.UsageError, match=r"model\.safetensors does not match its checksum"):
        engines.evaluate(engines.Pretrained(stopped / "checkpoint-6"), tiny.rows(2))


@pytest.mark.parametrize("line", [b'{"step": 2, "lo\xff', b'{"step": 2, "loss": "high"}', b"[" * 10**5], ids=len)
def test_a_damaged_old_line_of_the_metrics_is_kept_and_named_and_fails_nothing(line, stopped, runs, caplog):
    lines = (stopped / "metrics.jsonl").read_bytes().split(b"\n")
    (stopped / "metrics.jsonl").write_bytes(b"\n".join([lines[0], line, *lines[2:]]))
    assert train_here(stopped, **AUTO)["step"] == 8
    first, kept, *others = (stopped / "metrics.jsonl").read_bytes().splitlines()
    assert kept == line
    assert list(map(json.loads, [first, *others])) == [each for each in history(runs / "unbroken") if each["step"] != 2]
    assert caplog.text.count("metrics.jsonl has damaged lines, which the report and the trackers leave out: 2.") == 1
    assert "left out</th><td>2</td>" in (stopped / "report.html").read_text()


def test_a_torn_last_line_of_the_metrics_is_dropped(stopped, runs, caplog):
    with (stopped / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 7, "lo')
    train_here(stopped, **AUTO)
    assert "metrics.jsonl ends with damaged lines, which are dropped: 2." in caplog.text
    assert_identical(stopped, runs / "unbroken")


def test_auto_starts_afresh_where_there_never_was_a_checkpoint(stopped, runs, tmp_path):
    for path in stopped.glob("checkpoint-*"):
        shutil.rmtree(path)
    for folder in (stopped, tmp_path / "new"):
        train_here(folder, **AUTO)
        assert_identical(folder, runs / "unbroken")


@pytest.mark.parametrize("save_steps", [2, 0])
def test_auto_does_nothing_to_a_finished_run(save_steps, tmp_path):
    metrics = train_here(tmp_path, save_steps=save_steps, **AUTO)
    before = contents(tmp_path)
    assert train_here(tmp_path, save_steps=save_steps, **AUTO) == metrics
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
