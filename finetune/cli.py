"""The `finetune` command."""

import difflib
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from engines.errors import UsageError
from finetune.console.exits import run
from finetune.jobs import JOBS, naming_the_right_job

# For each command: the module that has its `main`, and its line in the help.
_GROUPS = {
    "before a run": {
        "doctor": ("finetune.commands.doctor.command", "Check that this machine can train, and say what to fix."),
        "convert": ("finetune.commands.convert.command", "Translate a config of Axolotl, LLaMA-Factory or TRL."),
        "plan": ("finetune.commands.plan.command", "Estimate whether a model fits in memory, and how to launch it."),
        "inspect": ("finetune.commands.inspect", "Show the examples that a job would train on."),
        "prepare": ("finetune.commands.prepare", "Tokenise a job's data into the cache, ahead of time."),
    },
    "jobs (with no flags, each does a sample run)": {job.name: (job.script, job.summary) for job in JOBS},
    "after a run": {
        "report": ("finetune.commands.report", "Write an HTML report on one or more runs."),
        "generate": ("finetune.commands.generate", "Complete prompts, or chat, with a language model."),
        "predict": ("finetune.commands.predict.command", "Label or score a file's rows with a trained model."),
        "export": ("finetune.commands.export.command", "Turn a run or a checkpoint into a plain model folder."),
        "cache": ("finetune.commands.cache", "List or clean the cache of tokenised data."),
    },
}
COMMANDS = {name: command for group in _GROUPS.values() for name, command in group.items()}


def main(argv: Sequence[str] | None = None) -> int:
    return run(_dispatch, sys.argv[1:] if argv is None else argv)


def _dispatch(argv: Sequence[str]) -> None:
    # The deepspeed launcher puts this before all other arguments.
    argv = [word for word in argv if not word.startswith("--local_rank=")]
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: finetune COMMAND [flags]")
        for title, group in _GROUPS.items():
            print(f"\n{title}:", *(f"  {name:10}{summary}" for name, (_, summary) in group.items()), sep="\n")
        print("\n`finetune COMMAND --help` lists a command's flags.")
        return
    if argv[0] == "--version":
        print(f"ds-finetune {importlib.metadata.version('ds-finetune')}")
        return
    if argv[0] not in COMMANDS:
        close = difflib.get_close_matches(argv[0], COMMANDS, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"unknown command {argv[0]!r}. {advice}")
    with naming_the_right_job():
        importlib.import_module(COMMANDS[argv[0]][0]).main(argv[1:])


if __name__ == "__main__":
    sys.exit(main())
