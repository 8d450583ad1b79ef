"""What every format's reader is given, and the size limits that they all enforce."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from engines.errors import UsageError
from engines.system.nesting import MAX_NESTING
from finetune.inputs.options import ReadingOptions
from finetune.inputs.rows import RowErrors, column_key, root_of

# A document of a million tokens has about four million characters.
MAX_ROW_CHARACTERS = 32_000_000
# A tokenizer needs over 100 bytes for each character, so it is given no more of one text at once.
MAX_TOKENISED_CHARACTERS = 1_000_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"


class DataFile(Protocol):
    """A `Path`, or a file elsewhere that opens like one. Messages call it by its `str`."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"]) -> Any:
        """An `io.BufferedReader`."""


@dataclass(frozen=True)
class Reading:
    """One pass over one file. `known` holds the keys of the columns that the job can use."""

    path: DataFile
    options: ReadingOptions
    errors: RowErrors
    known: frozenset[str] = frozenset()

    def log_guess(self, guess: str) -> None:
        self.errors.notices.info(f"{self.path}: {guess}.")


def known_keys(names: Iterable[str]) -> frozenset[str]:
    """The keys of the columns that a job can use, and of those in which its dotted paths start."""
    return frozenset(key for name in names for key in (column_key(name), root_of(name)) if key)


def column_keys(names: Iterable[str], known: frozenset[str], where: object) -> dict[str, str]:
    """A distinct key for each column, with its name. An unnamed column is named by its position: `column_3`."""
    keys: dict[str, str] = {}
    for position, name in enumerate(names, 1):
        key = column_key(name) or f"column_{position}"
        if key in keys and key in known:
            raise UsageError(f'{where}: the columns "{keys[key]}" and "{name}" have the same name. Rename one of them.')
        while key in keys:
            key += f"_{position}"
        keys[key] = name
    return keys
