"""A job that resumes a run and names no model takes its other flags from that run's record."""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.system.nesting import load_json
from finetune.flags import parsing
from finetune.flags.command_line import program_in, spelled

logger = logging.getLogger(__name__)

_WHERE_TO_RESUME = {"output_dir", "resume_from_checkpoint"}
_PERHAPS_PATHS = ("tokenizer_name", "dataset_name", "chat_template", "deepspeed", "resume_from_checkpoint")
_FROM_ACCELERATE = ("gradient_accumulation_steps", "max_grad_norm", "bf16", "fp16")


@contextmanager
def completed_from_record(job: type, argv: Sequence[str], prog: str) -> Iterator[Sequence[str]]:
    """The flags to run with. If they are a record's, the block runs in the directory that their paths start from."""
    given, _, notes = parsing.given(job, argv, prog=prog)
    folder = None if "model_name_or_path" in given else _resumed_run(given)
    # The flags of a sample run never name a model, so these may well be all of them.
    may_be_complete = bool(given.keys() - _WHERE_TO_RESUME)
    status = _status_of(folder) if folder else None
    if folder is None or status is None:
        if folder and given["resume_from_checkpoint"] == "auto" and not may_be_complete:
            _refuse_run_with_no_record(folder)
        yield argv
        return
    recorded = _recorded_flags(job, status, prog, folder)
    if "model_name_or_path" not in recorded and may_be_complete:
        yield argv
        return
    for note in notes:
        logger.info("%s", note)
    logger.info("%s goes on with its recorded flags: %s", folder, shlex.join(spelled(recorded)) or "none")
    directory = Path(status["directory"])
    if not directory.is_dir():
        logger.warning("It was started in %s, which is gone, so its relative paths now start from here.", directory)
        directory = Path.cwd()
    if not directory.samefile(Path.cwd()):
        given = {name: _from_anywhere(name, value) for name, value in given.items()}
    with chdir(directory):
        yield spelled(recorded | given)


def _resumed_run(given: Mapping[str, Any]) -> Path | None:
    wanted = given.get("resume_from_checkpoint")
    if wanted == "auto":
        return Path(given["output_dir"]) if "output_dir" in given else None
    return None if wanted is None else Path(wanted).absolute().parent


def _status_of(folder: Path) -> dict[str, Any] | None:
    """None if no run is on record there, or if its record is damaged."""
    # It imports torch, which a mistyped flag should not cost.
    from engines.storage.run_folder import STATUS_FILE

    try:
        status = load_json((folder / STATUS_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return status if isinstance(status, dict) and status.keys() >= {"command", "directory"} else None


def _refuse_run_with_no_record(folder: Path) -> None:
    if any(folder.glob("checkpoint-*")):
        raise UsageError(
            f"{folder} has checkpoints, but its run.json is missing or damaged, so its flags are not known. Add the "
            "flags that it was started with."
        )


def _recorded_flags(job: type, status: Mapping[str, Any], prog: str, folder: Path) -> dict[str, Any]:
    if status["command"] is None:
        raise UsageError(f"{folder} was started from Python, so it has no flags on record. Run that script again.")
    words = shlex.split(status["command"])
    if not (program := program_in(words, prog)):
        raise UsageError(f"{folder} is not a run of `{prog}`. It was started with:\n  {status['command']}")
    recorded = parsing.given(job, words[len(program) :], prog=prog).values
    if words[0] != "accelerate":
        return recorded
    # Its config is no part of the command, and may have set these.
    settings, defaults = status.get("settings", {}), {field.name: field.default for field in parsing.all_options(job)}
    claimed = {name: settings[name] for name in _FROM_ACCELERATE if name in settings}
    return {name: value for name, value in claimed.items() if value != defaults[name]} | recorded


def _from_anywhere(name: str, value: Any) -> Any:
    """A flag that was typed here, with its paths made absolute."""
    if isinstance(value, tuple):
        return tuple(_from_anywhere(name, item) for item in value)
    # Unlike `Path.exists`, this takes a chat template's text, which is too long for a file's name.
    is_found = name in _PERHAPS_PATHS and value != "auto" and os.access(value, os.F_OK)
    return str(Path(value).expanduser().absolute()) if is_found or name.endswith(("_file", "_dir")) else value
