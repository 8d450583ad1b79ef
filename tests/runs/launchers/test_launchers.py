"""Every launcher gives the same result. These start real launchers, so each takes many seconds."""

import json
import os
import runpy
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.clm_job import ROOT, flags_for, launch, launched
from tests.support.hosts import free_port
from tests.support.ranks import Ranks, on_ranks, run_command
from tests.support.reference import assert_same_curve
from tests.support.runs import history, saved_steps, status


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*flags_for(tmp_path_factory.mktemp("model")), "--max_steps", 4]


def curve_on_one_rank(flags, folder):
    assert run_command(1, "clm", *flags, "--output_dir", folder)[0] == [0]
    return history(folder)


@pytest.fixture(scope="module")
def expected(flags, tmp_path_factory):
    return curve_on_one_rank(flags, tmp_path_factory.mktemp("run"))


def layout(folder):
    record = json.loads((folder / "run.json").read_text())
    return f"{record['layout']}, {record['precision']}"


def as_deepspeed_starts_it(script, *argv):
    os.chdir(ROOT)
    sys.argv = [script, f"--local_rank={os.environ['LOCAL_RANK']}", *argv]
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(script, run_name="__main__")
    return ending.value.code


def test_ctrl_c_under_deepspeed_saves_and_prints_the_command_that_resumes(flags, tmp_path, tmp_path_factory):
    """A launch imports torch and DeepSpeed anew in four processes, so the same launcher is not started twice."""
    # Enough steps that the signal comes before the last.
    flags = [*flags, "--max_steps", 16]
    expected = curve_on_one_rank(flags, tmp_path_factory.mktemp("run"))
    options = ["--num_accelerators", "2", "--master_port", str(free_port())]
    job = ["finetune/clm.py", *map(str, flags), "--deepspeed", "ds_configs/zero3.json", "--output_dir", str(tmp_path)]
    with launched("deepspeed", *options, *job) as launcher:
        while launcher.poll() is None and not (tmp_path / "metrics.jsonl").exists():
            time.sleep(0.005)
        os.killpg(launcher.pid, signal.SIGINT)
        output = launcher.communicate(timeout=60)[0]
    print(output)
    assert (status(tmp_path), saved_steps(tmp_path)) == ("stopped", [history(tmp_path)[-1]["step"]])
    program, *words = shlex.split(output.split("To resume:\n")[1].splitlines()[0])
    assert Path(program).samefile(Path(sys.executable).with_name("deepspeed"))
    assert words == [*options, *job, "--resume_from_checkpoint", "auto"]
    assert on_ranks(2, as_deepspeed_starts_it, *words[len(options) :]) == [0, 0]
    assert layout(tmp_path) == "ZeRO-3 on 2 ranks, fp32"
    assert_same_curve(history(tmp_path), expected)


def handed_to_torchrun(words):
    """The number of ranks and the variables with which `accelerate launch` would call torchrun."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed import run

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    before, calls = set(os.environ.items()), []
    run.run = lambda options: calls.append((int(options.nproc_per_node), dict(set(os.environ.items()) - before)))
    launch_command(launch_command_parser().parse_args(words))
    return calls


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("trl__deepspeed_zero2.yaml", "ZeRO-2 on 2 ranks, bf16"),
        ("trl__deepspeed_zero3.yaml", "ZeRO-3 on 2 ranks, bf16"),
        ("trl__multi_gpu.yaml", "DDP on 2 ranks, bf16"),
    ],
)
def test_accelerate_runs_other_projects_configs_as_they_are(name, wanted, shared_data, flags, expected, tmp_path):
    """Forked ranks stand in for torchrun's. The next test starts all of accelerate's processes."""
    words = ["--config_file", shared_data / "launch_configs" / name, "--num_processes", 2]
    words += ["--main_process_port", free_port(), ROOT / "finetune/clm.py"]
    (((ranks, variables),),) = on_ranks(1, handed_to_torchrun, list(map(str, words)))
    assert run_command(ranks, "clm", *flags, "--bf16", "true", "--output_dir", tmp_path, env=variables)[0] == [0, 0]
    assert layout(tmp_path) == wanted
    assert_same_curve(history(tmp_path), expected, tolerance=0.02)


def test_accelerate_runs_a_bundled_config(flags, expected, tmp_path):
    config = ["--config_file", ROOT / "ds_configs/accelerate_zero2.yaml", "--main_process_port", free_port()]
    assert launch("accelerate", "launch", *config, "--module", "finetune.clm", *flags, "--output_dir", tmp_path)[0] == 0
    assert layout(tmp_path) == "ZeRO-2 on 2 ranks, fp32"
    assert_same_curve(history(tmp_path), expected)


def test_a_launcher_that_starts_fewer_ranks_than_asked_is_reported(flags, expected, tmp_path):
    accelerate = ["accelerate", "launch", "--num_processes", 2, "finetune/clm.py"]
    code, output = launch(*accelerate, *flags, "--output_dir", tmp_path)
    assert code == 0
    assert "was asked for 2 processes, but started 1" in output
    assert_same_curve(history(tmp_path), expected)


def as_srun_starts_it(argv):
    from finetune import cli

    rank = os.environ.pop("RANK")
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]
    os.environ["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS="2")
    return cli.main(argv)


def test_tasks_that_srun_starts_train_together(flags, expected, tmp_path):
    argv = ["clm", *map(str, flags), "--deepspeed", "zero1", "--output_dir", str(tmp_path)]
    with Ranks(2, as_srun_starts_it, argv) as ranks:
        ranks.outcomes()
    assert (status(tmp_path), layout(tmp_path)) == ("finished", "ZeRO-1 on 2 ranks, fp32")
    assert_same_curve(history(tmp_path), expected)


def as_mpirun_starts_it(argv):
    from finetune import cli

    for ours, theirs in (("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK")):
        os.environ[f"OMPI_COMM_WORLD_{theirs}"] = os.environ.pop(ours)
    return cli.main(argv)


def test_ranks_that_mpirun_starts_need_no_gpu_with_their_number(flags, expected, tmp_path):
    argv = ["clm", *map(str, flags), "--deepspeed", "zero2", "--output_dir", str(tmp_path)]
    assert on_ranks(2, as_mpirun_starts_it, argv) == [0, 0]
    assert_same_curve(history(tmp_path), expected)


def with_no_launcher(argv):
    from finetune import cli

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return cli.main(argv)


@pytest.mark.parametrize("config", ["zero2", "zero3_offload"])
def test_deepspeed_needs_no_launcher(config, flags, expected, tmp_path):
    argv = ["clm", *map(str, flags), "--deepspeed", config, "--output_dir", str(tmp_path)]
    assert on_ranks(1, with_no_launcher, argv) == [0]
    assert_same_curve(history(tmp_path), expected)
