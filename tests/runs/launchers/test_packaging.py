"""The wheel is whole, and the two packages keep to their places."""

import ast
import subprocess
import sys
import zipfile

import pytest

from finetune import cli
from tests.support.clm_job import ROOT, flags_for, launch
from tests.support.runs import status


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and part.value)


@pytest.mark.parametrize(("package", "forbidden"), [("engines", {"finetune"}), ("finetune", set())])
def test_engines_never_imports_finetune_and_neither_imports_what_is_not_installed(package, forbidden):
    imports = [(path, str(name)) for path in (ROOT / package).rglob("*.py") for name in imported_by(path)]
    assert len(imports) > 500
    assert [pair for pair in imports if pair[1].split(".")[0] in {*forbidden, "benchmarks", "tests"}] == []


def test_no_file_beside_the_jobs_hides_a_standard_module():
    """Launching finetune/clm.py puts its folder first on the path."""
    assert not {path.stem for path in (ROOT / "finetune").iterdir()} & sys.stdlib_module_names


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
    command = ["env", "-C", tmp_path, sys.executable, "-c", script, "clm", *flags]
    assert launch(*command, env={"PYTHONPATH": str(tmp_path / "site")})[0] == 0
    assert (status(tmp_path / "run"), (tmp_path / "run/report.html").exists()) == ("finished", True)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    try:
        assert cli.main([command, "--help"]) == 0
    except SystemExit as end:
        assert end.code == 0
    assert capsys.readouterr().out.startswith(f"usage: finetune {command}")
