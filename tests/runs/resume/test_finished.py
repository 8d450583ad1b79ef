"""`auto` verifies a finished run, and makes again whatever of its outputs is missing or damaged."""

import json
import os
import shutil
import signal

import pytest

import engines
from finetune import cli
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.runs import AUTO, assert_identical, contents, flip_a_bit, status, train, train_here, truncate

LAST = {"max_steps": 4, "save_only_model": True}
# The loss falls, so the first evaluation stays the best, and it alone is saved.
BEST = {"max_steps": 4, "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True, "save_steps": 0}
SHARDED = {"max_steps": 4, "max_shard_megabytes": 0.02}
KINDS = {"last": LAST, "best": BEST, "sharded": SHARDED}
SCORED = {"eval_data": tiny.rows(10), "test_data": tiny.rows(3, seed=1)}


class NoTraining(engines.Callback):
    def on_step(self, record, model):
        raise AssertionError("no step is left to take")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for kind, settings in KINDS.items():
        train_here(folder / kind, extras=SCORED, **settings)
    return folder


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


def resume(folder, **extras):
    return train_here(folder, extras=SCORED | {"callbacks": [NoTraining()]} | extras, **KINDS[folder.name], **AUTO)


def outputs(folder):
    """All but the files that say when and how often the run was started."""
    names = {path.name for path in folder.iterdir() if path.is_file()} - {"run.json", "events.jsonl", "report.html"}
    return {name: (folder / name).read_bytes() for name in names}


def as_released(folder):
    record = json.loads((folder / "run.json").read_text())
    del record["completion"], record["checksum"]
    (folder / "run.json").write_text(json.dumps(record))
    page = (folder / "report.html").read_text()
    (folder / "report.html").write_text(page[: page.rindex("\n<!--")])
    return folder


@pytest.mark.parametrize(
    ("kind", "file", "damage"),
    [
        ("last", "model.safetensors", os.remove),
        ("last", "config.json", flip_a_bit),
        ("best", "model.safetensors", flip_a_bit),
        ("sharded", "model.safetensors.index.json", truncate),
        ("sharded", "model.safetensors", lambda path: path.write_bytes(b"stray")),
        ("best", "all_results.json", os.remove),
        ("last", "all_results.json", flip_a_bit),
    ],
)
def test_a_damaged_output_is_made_again_with_no_training(kind, file, damage, copy_of, originals, caplog):
    folder = copy_of(kind)
    damage(folder / file)
    damaged = [path.read_bytes() for path in folder.glob(file)]
    assert resume(folder) == json.loads((originals / kind / "all_results.json").read_text())
    assert (outputs(folder), status(folder)) == (outputs(originals / kind), "finished")
    assert [path.read_bytes() for path in folder.glob(f"set-aside/*/{file}")] == damaged
    assert file in caplog.text
    assert caplog.text.count("Moved to") <= 1


@pytest.mark.parametrize("damage", [os.remove, truncate, flip_a_bit])
def test_a_damaged_report_is_written_again(damage, copy_of):
    folder = copy_of("last")
    before = contents(folder)
    damage(folder / "report.html")
    resume(folder)
    assert contents(folder) == before


def test_the_ranks_of_another_layout_rebuild_the_model(copy_of, originals):
    folder = copy_of("best")
    truncate(folder / "model.safetensors")
    on_ranks(2, train, "zero3", folder, BEST | AUTO, SCORED | {"callbacks": [NoTraining()]})
    assert outputs(folder) == outputs(originals / "best")


def test_without_its_last_checkpoint_the_model_is_trained_again_from_the_one_before(copy_of, originals):
    folder = copy_of("sharded")
    for path in (folder / "config.json", folder / "checkpoint-4/config.json"):
        path.unlink()
    resume(folder, callbacks=[])
    assert_identical(folder, originals / "sharded")


def test_a_model_that_no_checkpoint_can_rebuild_is_an_error_and_nothing_is_touched(copy_of, capsys):
    folder = copy_of("best")
    for path in folder.rglob("model.safetensors"):
        flip_a_bit(path)
    before = contents(folder)
    with pytest.raises(engines.UsageError, match=r"model\.safetensors does not match its checksum, and no checkpoint"):
        resume(folder)
    assert contents(folder) == before
    assert cli.main(["export", str(folder), "--output_dir", str(folder.parent / "out")]) == 2
    assert "does not match its checksum" in capsys.readouterr().err


def test_an_unexpected_file_is_not_exported_in_place_of_the_final_shards(copy_of, originals, capsys):
    folder = copy_of("sharded")
    shutil.copy(originals / "best/model.safetensors", folder)
    assert cli.main(["export", str(folder), "--output_dir", str(folder.parent / "out")]) == 2
    assert "model.safetensors is not the run's own" in capsys.readouterr().err


def test_a_damaged_status_does_not_keep_a_run_from_resuming(copy_of, originals):
    folder = copy_of("last")
    truncate(folder / "run.json")
    resume(folder)
    assert_identical(folder, originals / "last")


def misspell(path, key):
    path.write_text(path.read_text().replace(f'"{key}"', f'"{key[:-1]}X"'))


@pytest.mark.parametrize("key", ["global_batch_size", "completion", "model_files", "is_trained", "checksum"])
def test_a_changed_letter_in_the_status_does_not_hide_damaged_weights(key, copy_of, originals):
    folder = copy_of("last")
    misspell(folder / "run.json", key)
    flip_a_bit(folder / "model.safetensors")
    resume(folder)
    assert_identical(folder, originals / "last")


def test_a_run_with_a_changed_letter_in_its_status_is_not_exported(copy_of, capsys):
    folder = copy_of("last")
    misspell(folder / "run.json", "model_files")
    assert cli.main(["export", str(folder), "--output_dir", str(folder.parent / "out")]) == 2
    assert "run.json is damaged" in capsys.readouterr().err


def test_a_changed_letter_in_a_status_that_has_no_checksum_does_not_keep_a_run_from_resuming(copy_of, originals):
    folder = as_released(copy_of("last"))
    misspell(folder / "run.json", "global_batch_size")
    resume(folder)
    assert_identical(folder, originals / "last")


def test_a_run_that_has_no_checksums_counts_as_finished(copy_of):
    folder = as_released(copy_of("best"))
    before = contents(folder)
    resume(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(("file", "damage"), [("model.safetensors", truncate), ("all_results.json", os.remove)])
def test_a_run_that_has_no_checksums_is_rebuilt_too(file, damage, copy_of, originals):
    folder = as_released(copy_of("last"))
    damage(folder / file)
    assert resume(folder)["test_loss"] == json.loads((originals / "last/all_results.json").read_text())["test_loss"]
    assert_identical(folder, originals / "last")


class InterruptsWhenRead(list):
    def __getitem__(self, index):
        signal.raise_signal(signal.SIGINT)
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", ["last", "best"])
def test_ctrl_c_during_test_scoring_stops_the_run_and_auto_finishes_it_with_no_training(kind, originals, tmp_path):
    folder, settings = tmp_path / kind, KINDS[kind] | {"save_steps": 0}
    with pytest.raises(engines.TrainingStopped, match="SIGINT after its last step"):
        train_here(folder, extras=SCORED | {"test_data": InterruptsWhenRead(SCORED["test_data"])}, **settings)
    assert (status(folder), (folder / "all_results.json").exists()) == ("stopped", False)
    expected, metrics = json.loads((originals / kind / "all_results.json").read_text()), resume(folder)
    assert [metrics[key] for key in ("eval_loss", "test_loss")] == [expected["eval_loss"], expected["test_loss"]]
    assert_identical(folder, originals / kind)
    assert not (folder / "set-aside").exists()


def test_ctrl_c_while_the_final_model_is_written_is_not_swallowed(tmp_path):
    class Tokenizer:
        def save_pretrained(self, folder):
            if "model" in folder.name:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(engines.TrainingStopped, match="SIGINT just as it had finished"):
        train_here(tmp_path, extras={"tokenizer": Tokenizer()}, max_steps=1)
    assert status(tmp_path) == "finished"
