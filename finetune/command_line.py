"""From a job's values back to a command, for a user to type or for a process of our own."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engines import launch
from engines.settings import OF_ONE_FOLDER


def spelled(values: Mapping[str, Any]) -> list[str]:
    """As flags that give the same values again."""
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


def repetition(values: Mapping[str, Any], argv: Sequence[str], prog: str) -> str:
    """The command that does this run again in a new folder, under the same launcher. It needs no YAML file."""
    typed = [word for word in launch.launch_command() if not word.startswith("--local_rank=")]
    own = [word for word in argv if not word.startswith("--local_rank=")]
    start = typed[: len(typed) - len(own)]
    is_this_command = start + own == typed and any("finetune" in word for word in start[-2:])
    if start[1:] and Path(start[1]).name == "finetune" and Path(start[0]).name.startswith("python"):
        del start[0]
    program = [Path(start[0]).name, *start[1:]] if is_this_command else prog.split()
    return shlex.join([*program, *spelled({name: v for name, v in values.items() if name not in OF_ONE_FOLDER})])


def python_running(module: str) -> list[str]:
    """One of this package's modules. A user's own finetune.py in the current folder must not be taken for it."""
    is_in_checkout = Path(__file__).resolve().parents[1] == Path.cwd().resolve()
    return [sys.executable, *([] if is_in_checkout else ["-P"]), "-m", module]


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
