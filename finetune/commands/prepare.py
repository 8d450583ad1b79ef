"""`finetune prepare JOB`."""

from collections.abc import Sequence

from finetune.commands.inspect import job_module


def main(argv: Sequence[str]) -> None:
    if job := job_module("prepare", "Tokenise a job's data into the cache. It needs no GPU and no weights.", argv):
        job.prepare(argv[1:])
