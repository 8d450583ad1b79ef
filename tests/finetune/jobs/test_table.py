"""Every job provides what the table of jobs promises, and no command knows a job by name."""

import ast
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import finetune
from finetune.flags import parsing
from finetune.flags.argument_parser import all_options
from finetune.jobs import JOBS, jobs_supporting
from finetune.jobs.recorded_run import parsed_job

PACKAGE = Path(finetune.__file__).parent
FUNCTIONS = {
    "inspect": {"inspect.main": ["argv"], "inspect.prepare": ["argv"]},
    "plan": {"plan.describe": ["job"], "setup.handles": ["name", "config"]},
    "predict": {"predict.load": ["request", "config"], "setup.handles": ["name", "config"]},
}
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)


@each_job
def test_a_job_has_a_script_and_the_functions_of_each_command_that_it_supports(job):
    assert callable(importlib.import_module(job.script).main)
    for command in filter(job.supports, FUNCTIONS):
        for path, parameters in FUNCTIONS[command].items():
            module, function = path.split(".")
            assert list(inspect.signature(getattr(job.module(module), function)).parameters) == parameters


def test_the_commands_find_their_jobs():
    names = {job.name for job in JOBS}
    assert set(jobs_supporting("inspect")) == set(jobs_supporting("plan")) == names - {"split"}
    # `finetune generate` runs the models of the other jobs.
    assert set(jobs_supporting("predict")) == names - {"split", "clm", "dpo", "seq2seq"}


def test_no_command_names_a_job_or_imports_from_one():
    names = {job.name for job in JOBS}
    # `convert` writes particular jobs' flags, and a GGUF export reads a tokenizer's key "split".
    paths = (path for path in (PACKAGE / "commands").rglob("*.py") if path.parent.name not in ("convert", "gguf"))
    for path in [PACKAGE / "cli.py", *paths]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant):
                assert node.value not in names, f"{path}:{node.lineno}"
            elif isinstance(node, ast.ImportFrom):
                assert not any(node.module.startswith(f"finetune.jobs.{name}") for name in names), path


@each_job
def test_a_job_reads_its_command_line_once(job, monkeypatch):
    read, calls = parsing.read, []
    monkeypatch.setattr(parsing, "read", lambda *args, **kwargs: calls.append(args) or read(*args, **kwargs))
    with parsed_job(job.flags, ["--seed", "1"], f"finetune {job.name}") as parsed:
        assert (parsed.is_sample, parsed.training.seed, len(calls)) == (True, 1, 1)


@each_job
def test_help_opens_with_an_example_and_the_common_flags_and_lists_all_without_torch(job):
    code = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None); "
        f"runpy.run_module({job.script!r}, run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stderr
    _, *parts = re.split(r"^(\S.*):$", done.stdout, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    listed = {title: re.findall(r"^  --(\w+)", text, re.MULTILINE) for title, text in sections.items()}
    assert list(sections)[:2] == ["examples", "common flags"]
    assert f"finetune {job.name} --" in sections["examples"]
    assert len(listed["common flags"]) == 12
    everything = [name for names in listed.values() for name in names]
    assert sorted(everything) == sorted(["config", *(field.name for field in all_options(job.flags))])


@each_job
def test_the_examples_in_the_help_are_valid_commands(job):
    for line in job.flags.examples.replace("\\\n", " ").strip().splitlines():
        _, flags = re.split(rf"finetune[ .]{job.name} ", line)
        assert not job.flags.parse(shlex.split(flags), f"finetune {job.name}").is_sample
