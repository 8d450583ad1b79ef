"""A limit on the nesting depth of users' JSON and YAML, since the code that walks such values is recursive."""

import json
from pathlib import Path
from typing import Any

from engines.errors import UsageError

# A tool's schema nests about ten deep, and a config less.
MAX_NESTING = 64
TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels"


def load_json(text: str | bytes) -> Any:
    """Like `json.loads`, but also raises ValueError for a value that nests too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if nests_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def refuse_deep_json(path: Path) -> None:
    """Check the depth of a file that a library will read. Any other error in it is left for the library to report."""
    try:
        load_json(path.read_bytes())
    except (OSError, ValueError) as error:
        if error.args == (TOO_DEEP,):
            raise UsageError(f"{path} cannot be read: {TOO_DEEP}. Replace the file.") from error


def nests_too_deep(value: Any) -> bool:
    """Return whether `value` exceeds the limit. This is fast even if it is cyclic or repeats one object many times."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        parents = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not parents:
            return False
        level = []
        for parent in parents:
            if isinstance(parent, dict):
                level.extend(parent.values())
            else:
                level.extend(parent)
    return True
