"""Resuming from what a run left behind: its recorded flags, and a checkpoint in place of a base model that is gone."""

import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from engines.errors import UsageError
from engines.system.urls import is_url
from finetune.flags import parsing
from finetune.flags.argument_parser import all_options
from finetune.flags.command_line import as_flags, program_prefix
from finetune.flags.parsing import ParsedFlags
from finetune.flags.trl import TRL
from finetune.jobs import naming_the_right_job
from finetune.jobs.flags import JobFlags

logger = logging.getLogger(__name__)

JobT = TypeVar("JobT", bound=JobFlags)

_RESUME_FLAGS = {"output_dir", "resume_from_checkpoint"}
_MAYBE_PATHS = (
    *("tokenizer_name", "ref_model_name_or_path", "dataset_name", "chat_template"),
    *("deepspeed", "resume_from_checkpoint"),
)
_FROM_ACCELERATE = ("gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16")


@contextmanager
def parsed_job(cls: type[JobT], argv: Sequence[str], prog: str) -> Iterator[JobT]:
    """Parse a job's command line.

    A command that resumes a run and names no model takes its other flags from the run's record. The block then runs in
    the directory where the run was started, so that the recorded relative paths hold.
    """
    flags = parsing.read(cls, argv, prog=prog)
    flags = _with_the_runs_padding(cls, flags)
    flags, directory = _completed_from_record(cls, flags) or (flags, None)
    with chdir(directory) if directory else nullcontext(), naming_the_right_job():
        yield cls.from_flags(flags)


def with_base_fallback(job: JobT) -> JobT:
    """If the base model's folder is gone, name the checkpoint that the job resumes from as its model."""
    # This imports torch, which `--help` should not wait for.
    from engines.checkpoint import stand_in

    name = job.model.model_name_or_path
    if name is None or (checkpoint := stand_in.find(name, job.training)) is None:
        return job
    changes: dict[str, Any] = {"model_name_or_path": str(checkpoint)}
    if getattr(job.model, "tokenizer_name", None) == name:
        changes["tokenizer_name"] = None
    return replace(job, model=replace(job.model, **changes))


def _with_the_runs_padding(cls: type[JobFlags], flags: ParsedFlags) -> ParsedFlags:
    """`dpo` and `reward` once accepted --pad_token without effect, and left it out of the command that they recorded.

    The command that started such a run must still resume it.
    """
    if cls.foreign_flags is not TRL or "pad_token" not in flags.values:
        return flags
    folder = _resumed_run(flags.values)
    if folder is None or (status := _status_of(folder)) is None or status["command"] is None:
        return flags
    has_trained = status.get("is_trained") or status.get("branched_from") or any(folder.glob("checkpoint-*"))
    if not has_trained or any(word.startswith("--pad_token") for word in shlex.split(status["command"])):
        return flags
    logger.warning("%s was trained without --pad_token, and keeps the padding token that it had.", folder)
    return replace(flags, values={name: value for name, value in flags.values.items() if name != "pad_token"})


def _completed_from_record(cls: type, flags: ParsedFlags) -> tuple[ParsedFlags, Path] | None:
    """Return the recorded flags, overridden by the given ones, and the run's directory. None if no record applies."""
    given = flags.values
    if "model_name_or_path" in given or (folder := _resumed_run(given)) is None:
        return None
    # A sample run never names a model, so the given flags may already be complete.
    may_be_complete = bool(given.keys() - _RESUME_FLAGS)
    if (status := _status_of(folder)) is None:
        if given["resume_from_checkpoint"] == "auto" and not may_be_complete:
            _refuse_run_with_no_record(folder)
        return None
    recorded = _recorded_flags(cls, status, flags.prog, folder)
    if "model_name_or_path" not in recorded and may_be_complete:
        return None
    logger.info("%s resumes with its recorded flags: %s", folder, shlex.join(as_flags(recorded)) or "none")
    directory = Path(status["directory"])
    if not directory.is_dir():
        logger.warning("It was started in %s, which is gone, so its relative paths now start from here.", directory)
        directory = Path.cwd()
    if not directory.samefile(Path.cwd()):
        given = {name: _with_absolute_paths(name, value) for name, value in given.items()}
    values = recorded | given
    origins = {name: f"--{name}" for name in values}
    return replace(flags, values=values, origins=origins, argv=as_flags(values)), directory


def _resumed_run(given: Mapping[str, Any]) -> Path | None:
    wanted = given.get("resume_from_checkpoint")
    if wanted == "auto":
        return Path(given["output_dir"]) if "output_dir" in given else None
    return None if wanted is None else Path(wanted).absolute().parent


def _status_of(folder: Path) -> dict[str, Any] | None:
    """Return the run's record, or None if it is missing or damaged."""
    # A mistyped flag should not wait for torch.
    import torch

    from engines.distributed.world import World
    from engines.storage.run_folder import STATUS_FILE, RunFolder

    try:
        status = RunFolder(folder, World(torch.device("cpu"))).read_json(STATUS_FILE)
    except (OSError, UsageError):
        return None
    return status if isinstance(status, dict) and status.keys() >= {"command", "directory"} else None


def _refuse_run_with_no_record(folder: Path) -> None:
    if any(folder.glob("checkpoint-*")):
        raise UsageError(
            f"{folder} has checkpoints, but its run.json is missing or damaged, so its flags are not known. Add the "
            "flags that it was started with."
        )


def _recorded_flags(cls: type, status: Mapping[str, Any], prog: str, folder: Path) -> dict[str, Any]:
    if status["command"] is None:
        raise UsageError(f"{folder} was started from Python, so it has no flags on record. Run that script again.")
    words = shlex.split(status["command"])
    if not (program := program_prefix(words, prog)):
        raise UsageError(f"{folder} is not a run of `{prog}`. It was started with:\n  {status['command']}")
    recorded = parsing.read(cls, words[len(program) :], prog=prog).values
    if words[0] != "accelerate":
        return recorded
    # accelerate's config file is not part of the command, and may have set these.
    settings, defaults = status.get("settings", {}), {field.name: field.default for field in all_options(cls)}
    configured = {name: settings[name] for name in _FROM_ACCELERATE if name in settings}
    return {name: value for name, value in configured.items() if value != defaults[name]} | recorded


def _with_absolute_paths(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_with_absolute_paths(name, item) for item in value)
    if name == "datasets":
        entry = {key: item and _with_absolute_paths(key, item) for key, item in json.loads(value).items()}
        return json.dumps(entry, ensure_ascii=False)
    if isinstance(value, str) and is_url(value):
        return value
    # Unlike `Path.exists`, this accepts a chat template's text, which is too long for a file name.
    is_found = name in _MAYBE_PATHS and value != "auto" and os.access(value, os.F_OK)
    return str(Path(value).expanduser().absolute()) if is_found or name.endswith(("_file", "_dir")) else value
