"""From a job's values back to a command, for a user to type or for a child process."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engines.distributed import launch
from engines.settings import OUTPUT_DIR_SETTINGS
from engines.system.urls import shown_command


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the flags that parse back into `values`."""
    words = []
    for name, value in values.items():
        items = [str(item).lower() if isinstance(item, bool) else str(item) for item in _items(value)]
        if value is True:
            words.append(f"--{name}")
        elif any(item.startswith("-") for item in items):
            words += [f"--{name}={item}" for item in items]
        elif items:
            words += [f"--{name}", *items]
    return words


def program_prefix(words: Sequence[str], prog: str) -> list[str]:
    """Return the words before the job's flags, including any launcher's. Empty if the command runs another job."""
    # As `finetune clm`, `finetune/clm.py` or `-m finetune.clm`.
    names_job = re.compile(rf"finetune(\.cli|/cli\.py)?[ /.]{prog.split()[-1]}(\.py)?$")
    starts = (list(words[:end]) for end in range(1, len(words) + 1))
    return next((start for start in starts if names_job.search(" ".join(start))), [])


def repeat_command(values: Mapping[str, Any], argv: Sequence[str], prog: str) -> str:
    """Return the command that repeats this run in a new folder, with the same launcher and no YAML file."""
    typed = [word for word in launch.launch_command() if not word.startswith("--local_rank=")]
    own = [word for word in argv if not word.startswith("--local_rank=")]
    start = typed[: len(typed) - len(own)]
    if start + own != typed or not any("finetune" in word for word in start[-2:]):
        # A resumed run's flags may come from its record.
        start = program_prefix(typed, prog) or prog.split()
    if start[1:] and Path(start[1]).name == "finetune" and Path(start[0]).name.startswith("python"):
        del start[0]
    flags = as_flags({name: value for name, value in values.items() if name not in OUTPUT_DIR_SETTINGS})
    return shown_command([Path(start[0]).name, *start[1:], *flags])


def module_command(module: str) -> list[str]:
    """Return the command that runs one of our modules. A finetune.py in the current folder must not shadow it."""
    is_in_checkout = Path(__file__).resolve().parents[2] == Path.cwd().resolve()
    return [sys.executable, *([] if is_in_checkout else ["-P"]), "-m", module]


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
