"""A row of a user's data, where it stands, and what is wrong with it."""

import logging
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from engines.errors import UsageError

logger = logging.getLogger(__name__)

FAULTS_SHOWN = 5
# A file with this many bad rows is wrong as a whole, and reading the rest would only delay the message.
FAULTS_BEFORE_STOPPING = 100
SPREADSHEET_ERRORS = frozenset(
    ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
)


class Place(NamedTuple):
    """Prints as "chats.jsonl, line 214"."""

    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


class Row(NamedTuple):
    """One record. The keys of `fields` have been through `column_key`; those of nested values have not.

    Every cell of a CSV, TSV or xlsx table is a string, and an empty one is "". JSON, Parquet and Arrow keep their
    types. A plain-text file gives a row for each line, whose `text` keeps its line end: `continues` is set on all but
    the file's last row, and joining the rows gives back the file.
    """

    fields: Mapping[str, Any]
    place: Place
    continues: bool = False
    spellings: Mapping[str, str] | None = None

    @property
    def as_written(self) -> dict[str, Any]:
        """`fields` under the file's own names for them, for output that stands beside the input."""
        spelt = {(self.spellings or {}).get(key) or key: value for key, value in self.fields.items()}
        return spelt if len(spelt) == len(self.fields) else dict(self.fields)


def column_key(name: str) -> str:
    """The spelling by which columns are matched: "Gold Label ", "gold-label" and "goldLabel" give "gold_label"."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip()
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name).casefold()


class Notices:
    """Logs what was guessed or left out while reading, once each, however many passes are made over a file."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._log(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._log(logging.WARNING, message)

    def _log(self, level: int, message: str) -> None:
        if not self._silent and message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)


class Faults:
    """Collects bad rows, so that one message lists several. Call `finish` after the last row.

    The readers report their guesses to `notices`.
    """

    def __init__(self, skip_bad_rows: bool = False, notices: Notices | None = None) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.notices = notices or Notices()
        self.count = 0
        self._first: list[str] = []

    def add(self, place: Place | str, cause: str, *, field: str | None = None) -> None:
        """Record a row that the caller leaves out. `cause` completes a sentence that starts with the field, if any."""
        self.count += 1
        if len(self._first) < FAULTS_SHOWN:
            subject = f'"{field}" ' if field else ""
            self._first.append(f"{place}: {subject}{cause.removesuffix('.')}.")
        if not self.skip_bad_rows and self.count >= FAULTS_BEFORE_STOPPING:
            raise self._error(f"at least {self.count}")

    def finish(self) -> None:
        """Raise if any row was bad, or, under `skip_bad_rows`, say how many were left out."""
        if self.count and not self.skip_bad_rows:
            raise self._error(f"{self.count:,}")
        if self.count:
            self.notices.warning(f"Skipped {counted(self.count, 'bad row')}:\n{self._listing()}")

    def _error(self, how_many: str) -> UsageError:
        if self.count == 1:
            return UsageError(f"{self._first[0]}\nCorrect or remove the row, or pass --skip_bad_rows.")
        return UsageError(
            f"{how_many} rows cannot be used:\n{self._listing()}\nCorrect or remove them, or pass --skip_bad_rows."
        )

    def _listing(self) -> str:
        rest = [f"and {self.count - len(self._first):,} more."] if self.count > len(self._first) else []
        return "\n".join(f"  {line}" for line in self._first + rest)


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 row", "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
