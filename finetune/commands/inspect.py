"""`finetune inspect JOB`."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from engines.errors import UsageError

_JOBS = {job: f"finetune.jobs.{job}.inspect" for job in ("clm", "classify", "vision")}


def job_module(command: str, summary: str, argv: Sequence[str]) -> ModuleType | None:
    """The module with the named job's `main` and `prepare`; None if help was asked for, and has been printed."""
    usage = f"finetune {command} {'|'.join(_JOBS)} [the job's flags]"
    if argv and argv[0] in ("-h", "--help"):
        print(f"usage: {usage}\n\n{summary}\n\n`finetune {command} JOB --help` lists the flags.")
        return None
    if not argv or argv[0] not in _JOBS:
        raise UsageError(f"name the job first: {usage}.")
    return importlib.import_module(_JOBS[argv[0]])


def main(argv: Sequence[str]) -> None:
    if job := job_module("inspect", "Show the examples that a job would train on. No weights are loaded.", argv):
        job.main(argv[1:])
