"""`finetune inspect JOB`."""

from collections.abc import Sequence
from types import ModuleType

from engines.errors import UsageError
from finetune.jobs import jobs_supporting


def main(argv: Sequence[str]) -> None:
    if module := inspect_module("inspect", "Show the examples that a job would train on. No weights are loaded.", argv):
        module.main(argv[1:])


def inspect_module(command: str, summary: str, argv: Sequence[str]) -> ModuleType | None:
    """Return the inspect.py of the job that `argv` starts with. For `--help`, print the help and return None."""
    jobs = jobs_supporting("inspect")
    usage = f"finetune {command} {'|'.join(jobs)} [the job's flags]"
    if argv and argv[0] in ("-h", "--help"):
        print(f"usage: {usage}\n\n{summary}\n\n`finetune {command} JOB --help` lists the flags.")
        return None
    if not argv or argv[0] not in jobs:
        raise UsageError(f"name the job first: {usage}.")
    return jobs[argv[0]].module("inspect")
