"""`--output_dir RUN --resume_from_checkpoint auto` is all that a job needs to go on, from any directory."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import engines
from finetune import cli
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import ROOT
from tests.support.images import save_class_folders, save_model
from tests.support.runs import AUTO, assert_identical, train_here
from tests.support.tickets import tickets, write_csv

RESUME = ["--output_dir", "run", "--resume_from_checkpoint", "auto"]


def lay_out(job, folder):
    """A model and data in `folder`. Gives the job's flags, whose paths are relative."""
    if job == "clm":
        tiny.save_causal_lm(folder / "base", dtype=torch.bfloat16)
        shutil.copy(ROOT / "data/clm_validation.jsonl", folder / "chats.jsonl")
        own = "--train_file chats.jsonl --max_length 256 --sample_answers 0 --added_tokens <new>"
    elif job == "classify":
        save_base(folder / "base")
        write_csv(folder / "tickets.csv", tickets(8))
        own = "--train_file tickets.csv --label_column Team --text_columns text"
    else:
        save_model(folder / "base")
        save_class_folders(folder / "pictures")
        own = "--data_dir pictures --image_size 32"
    return f"{job} --model_name_or_path base {own} --max_steps 2 --save_steps 1 --global_batch_size 4 --bf16 no".split()


@pytest.fixture(scope="module", params=["clm", "classify", "vision"])
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with chdir(folder):
        assert cli.main([*lay_out(request.param, folder), "--output_dir", "run"]) == 0
    return request.param, folder / "run"


def killed_copy(run, folder):
    """As the run was when its first step had been saved."""
    shutil.copytree(run / "checkpoint-1", folder / "checkpoint-1")
    shutil.copy(run / "metrics.jsonl", folder)
    status = json.loads((run / "run.json").read_text()) | {"status": "running", "is_trained": False}
    del status["completion"], status["checksum"]
    (folder / "run.json").write_text(json.dumps(status))
    return folder


def config_of(run):
    config = json.loads((run / "config.json").read_text())
    # timm repeats the labels here whenever it loads a folder that has them.
    config.get("pretrained_cfg", {}).pop("label_names", None)
    return config


def test_a_run_resumes_as_recorded_from_another_directory(unbroken, tmp_path, monkeypatch):
    job, run = unbroken
    monkeypatch.chdir(tmp_path)
    folder = killed_copy(run, tmp_path / "run")
    assert cli.main([job, *RESUME]) == 0
    assert_identical(folder, run)
    assert Path.cwd() == tmp_path


def test_a_full_fine_tune_resumes_once_its_base_is_gone(unbroken, tmp_path, capsys):
    """The limit removes the checkpoint that stands in for the base while the run still goes on."""
    job, run = unbroken
    folder, base = killed_copy(run, tmp_path / "run"), run.with_name("base")
    moved = base.rename(tmp_path / "moved")
    try:
        assert cli.main([job, *RESUME, "--output_dir", str(folder), "--save_total_limit", "1"]) == 0
        assert f"come from {folder}/checkpoint-1" in capsys.readouterr().err
        assert_identical(folder, run)
        assert config_of(folder) == config_of(run)
    finally:
        moved.rename(base)
    # Its records still name the real base.
    assert cli.main([job, *RESUME, "--output_dir", str(folder)]) == 0
    assert "nothing to do" in capsys.readouterr().err


def test_a_python_caller_resumes_once_its_base_is_gone_but_not_by_another_name(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base")
    train_here(tmp_path / "unbroken", model=engines.Pretrained(base), max_steps=2, save_steps=1)
    folder = killed_copy(tmp_path / "unbroken", tmp_path / "run")
    (base / "model.safetensors").unlink()
    with pytest.raises(engines.UsageError, match="mistyped"):
        train_here(folder, model=engines.Pretrained(tmp_path / "mistyped"), max_steps=2, **AUTO)
    train_here(folder, model=engines.Pretrained(base), max_steps=2, **AUTO)
    assert_identical(folder, tmp_path / "unbroken")
