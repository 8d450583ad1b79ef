"""What every format's reader is given, and the limits that they all keep."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from engines.errors import UsageError
from finetune.inputs.options import ReadingOptions
from finetune.inputs.rows import Faults, column_key

# A document of a million tokens has about four million characters; a tool's schema nests about ten deep.
MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 64

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"


@dataclass(frozen=True)
class Reading:
    """One pass over one file. `known` holds the keys of the columns that the job can use."""

    path: Path
    options: ReadingOptions
    faults: Faults
    known: frozenset[str] = frozenset()

    def say(self, guess: str) -> None:
        self.faults.notices.info(f"{self.path}: {guess}.")


def column_keys(names: Iterable[str], known: frozenset[str], where: object) -> dict[str, str]:
    """A distinct key for each column, with its name. One with no name is called by its position: `column_3`."""
    keys: dict[str, str] = {}
    for position, name in enumerate(names, 1):
        key = column_key(name) or f"column_{position}"
        if key in keys and key in known:
            raise UsageError(f'{where}: the columns "{keys[key]}" and "{name}" have the same name. Rename one of them.')
        while key in keys:
            key += f"_{position}"
        keys[key] = name
    return keys
