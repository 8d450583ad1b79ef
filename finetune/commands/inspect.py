"""`finetune inspect JOB`."""

from collections.abc import Sequence

from finetune.commands.choice import job_module


def main(argv: Sequence[str]) -> None:
    if job := job_module("inspect", "Show the examples that a job would train on. No weights are loaded.", argv):
        job.main(argv[1:])
