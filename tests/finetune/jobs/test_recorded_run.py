"""A resume takes its flags from the run's own record."""

import json

import pytest

from engines.distributed import launch
from engines.distributed.world import one_device
from engines.errors import UsageError
from engines.storage.run_folder import RunFolder
from finetune import cli
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.recorded_run import parsed_job
from finetune.jobs.split.flags import SplitJob
from tests.support.runs import train_here, truncate

RESUME = ["--output_dir", "run", "--resume_from_checkpoint", "auto"]


def record(folder, command, **more):
    (folder / "run").mkdir()
    (folder / "run/run.json").write_text(json.dumps({"command": command, "directory": str(folder), **more}))


def parsed(*words):
    with parsed_job(ClmJob, words, "finetune clm") as job:
        return job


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
    record(tmp_path, SplitJob.parse(cloud, "finetune split").training.command)
    monkeypatch.chdir(tmp_path)
    with parsed_job(SplitJob, RESUME, "finetune split") as job:
        assert job.split == SplitJob.parse(cloud, "finetune split").split


def test_a_sample_run_starts_and_resumes_with_the_two_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parsed(*RESUME).is_sample
    record(tmp_path, "finetune clm --max_steps 3")
    job = parsed(*RESUME)
    assert (job.is_sample, job.training.max_steps) == (True, 3)
    assert parsed(*RESUME, "--resume_with_changes").training.max_steps == -1


def test_flags_that_do_not_match_the_checksum_are_not_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/checkpoint-1").mkdir(parents=True)
    command = "finetune clm --model_name_or_path m --train_file f --save_total_limit 9"
    RunFolder(tmp_path / "run", one_device()).set_status("stopped", command=command, directory=str(tmp_path))
    assert parsed(*RESUME).training.save_total_limit == 9
    status = tmp_path / "run/run.json"
    status.write_text(status.read_text().replace("limit 9", "limit 1"))
    with pytest.raises(UsageError, match="its flags are not known"):
        parsed(*RESUME)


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
