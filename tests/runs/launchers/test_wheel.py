"""The wheel is complete."""

import subprocess
import sys
import zipfile

from tests.support.clm_job import ROOT, flags_for, launch
from tests.support.runs import status


def test_the_wheel_holds_two_typed_packages_and_trains_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"engines", "finetune"}
    assert {"engines/py.typed", "finetune/py.typed", "finetune/data/clm_train.jsonl"} <= names

    script = "import sys, finetune.cli as cli; assert cli.__file__.startswith(sys.path[1]); sys.exit(cli.main())"
    flags = [*flags_for(tmp_path), "--max_steps", 1, "--deepspeed", "zero2", "--output_dir", tmp_path / "run"]
    command = [sys.executable, "-c", script, "clm", *flags]
    assert launch(*command, env={"PYTHONPATH": str(tmp_path / "site")}, cwd=tmp_path)[0] == 0
    assert (status(tmp_path / "run"), (tmp_path / "run/report.html").exists()) == ("finished", True)
