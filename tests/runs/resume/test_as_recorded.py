"""`--output_dir RUN --resume_from_checkpoint auto` is all that a job needs to go on, from any directory."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import engines
from engines.distributed import launch
from finetune import cli
from finetune.jobs.clm.flags import ClmJob, parse_clm_job
from finetune.jobs.recorded_run import completed_from_record
from finetune.jobs.split.flags import SplitJob, parse_split_job
from tests.runs.classify.conftest import tickets, write_csv
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import ROOT
from tests.support.images import save_class_folders, save_model
from tests.support.runs import AUTO, assert_identical, train_here, truncate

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
    del status["completion"]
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


def record(folder, command, **more):
    (folder / "run").mkdir()
    (folder / "run/run.json").write_text(json.dumps({"command": command, "directory": str(folder), **more}))


def parsed(*words):
    with completed_from_record(ClmJob, words, "finetune clm") as flags:
        return parse_clm_job(flags, "finetune clm")


@pytest.mark.parametrize(
    "start",
    [
        "finetune clm",
        "python -m finetune.cli clm",
        "deepspeed --num_gpus 2 /srv/ds-finetune/finetune/clm.py",
        "torchrun --nproc_per_node 2 -m finetune.clm",
        "torchrun --no-python /venv/bin/finetune clm",
    ],
)
def test_the_recorded_flags_are_found_behind_any_launcher_and_typed_ones_win(start, tmp_path, monkeypatch):
    record(tmp_path, f"{start} --model_name_or_path m --train_file 'a b' c --seed 1 --max_steps 9")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    job = parsed(*RESUME, "--output_dir", "../run", "--max_steps", "10", "--validation_file", "v")
    assert (job.data.train_file, job.training.seed, job.training.max_steps) == (("a b", "c"), 1, 10)
    assert job.data.validation_file == (str(tmp_path / "elsewhere/v"),)


def test_the_new_record_has_the_launcher_that_resumed_the_run(tmp_path, monkeypatch):
    record(tmp_path, "finetune clm --model_name_or_path m --train_file f")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "launch_command", lambda: ["/bin/torchrun", "-m", "finetune.clm", *RESUME])
    assert parsed(*RESUME).training.command == "torchrun -m finetune.clm --model_name_or_path m --train_file f"


def test_what_accelerates_config_set_is_kept(tmp_path, monkeypatch):
    command = "accelerate launch --config_file a.yaml finetune/clm.py --model_name_or_path m --train_file f"
    record(tmp_path, command, settings={"gradient_accumulation_steps": 4, "max_grad_norm": 0.5, "bf16": None})
    monkeypatch.chdir(tmp_path)
    settings = parsed(*RESUME).training
    assert (settings.gradient_accumulation_steps, settings.max_grad_norm) == (4, 0.5)


def test_either_side_of_a_split_run_resumes_as_recorded(tmp_path, monkeypatch):
    cloud = ["--role", "cloud", "--model_name_or_path", "m", "--cloud_address", "127.0.0.1:5000"]
    record(tmp_path, parse_split_job(cloud, "finetune split").training.command)
    monkeypatch.chdir(tmp_path)
    with completed_from_record(SplitJob, RESUME, "finetune split") as flags:
        assert parse_split_job(flags, "finetune split").split == parse_split_job(cloud, "finetune split").split


def test_a_sample_run_starts_and_resumes_with_the_two_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parsed(*RESUME).is_sample
    record(tmp_path, "finetune clm --max_steps 3")
    job = parsed(*RESUME)
    assert (job.is_sample, job.training.max_steps) == (True, 3)
    assert parsed(*RESUME, "--resume_with_changes").training.max_steps == -1


def test_a_run_with_no_flags_for_this_job_on_record_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    record(tmp_path, "finetune classify --model_name_or_path m --train_file f")
    assert cli.main(["clm", *RESUME]) == 2
    assert "is not a run of `finetune clm`" in capsys.readouterr().err
    train_here(tmp_path / "python", max_steps=1)
    assert cli.main(["clm", *RESUME, "--output_dir", "python"]) == 2
    assert "was started from Python" in capsys.readouterr().err
    truncate(tmp_path / "python/run.json")
    assert cli.main(["clm", *RESUME, "--output_dir", "python"]) == 2
    assert "run.json is missing or damaged, so its flags are not known" in capsys.readouterr().err
