"""The command that `finetune plan` recommends does run."""

import shlex

from tests.support.clm_job import flags_for, plan_of
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve
from tests.support.runs import history


def test_a_recommended_command_runs_and_gives_the_result_of_the_users_own(tmp_path, capsys):
    flags = [*map(str, flags_for(tmp_path)), "--max_steps", "2"]
    roomy = plan_of(capsys, flags[1], shlex.join([*flags[2:], "--devices", "2", "--device_type", "cpu"]))
    tight = f"--devices 2 --device_type cpu --host_memory {2 * (roomy['recommended']['peak'] - 1e4) / 0.9e6}MB"
    words = shlex.split(plan_of(capsys, flags[1], f"{shlex.join(flags[2:])} {tight}")["recommended"]["command"])
    assert words[:5] == ["deepspeed", "--num_accelerators", "2", "--module", "finetune.clm"]
    assert words != shlex.split(roomy["recommended"]["command"])
    assert run_command(2, "clm", *words[5:], "--output_dir", tmp_path / "planned")[0] == [0, 0]
    assert run_command(1, "clm", *flags, "--output_dir", tmp_path / "own")[0] == [0]
    assert_same_curve(history(tmp_path / "planned"), history(tmp_path / "own"))
