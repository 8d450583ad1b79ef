"""`finetune prepare JOB`."""

from collections.abc import Sequence

from finetune.commands.inspect import inspect_module


def main(argv: Sequence[str]) -> None:
    summary = "Tokenise a job's data into the cache. It needs no GPU and no weights."
    if module := inspect_module("prepare", summary, argv):
        module.prepare(argv[1:])
