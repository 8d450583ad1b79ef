"""A row of a user's data, its location in a file, and the errors found in rows."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from engines.errors import UsageError

logger = logging.getLogger(__name__)

ERRORS_SHOWN = 5
# A file with this many bad rows is probably misread, and reading the rest would only delay the message.
ERRORS_BEFORE_STOPPING = 100
SPREADSHEET_ERRORS = frozenset(
    ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
)

_BAD_FRACTION_OF_A_MISREAD_FILE = 0.2
_ADVICE = "Check the flags that set its format and name its columns, or correct the file."
# `column_key` has turned the sign of -1 into an underscore.
_INDEX = re.compile(r"_?[0-9]{1,9}")
_ROLE_WORDS = {
    "a mask": ("mask", "masks", "masked", "ignore", "exclude", "excluded", "skip", "keep"),
    "a weight": ("weight", "weights", "weighting"),
    "a label": ("label", "labels", "target", "targets", "class", "classes"),
    "a split": ("split", "fold", "train", "valid", "validation", "test"),
}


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
    paths: tuple[str, ...] = ()
    """The keys of `fields` that are not columns of the file, but were copied out of nested values."""

    @property
    def as_written(self) -> dict[str, Any]:
        """`fields` under the file's own names for them, for output that repeats the input's columns."""
        own = {key: value for key, value in self.fields.items() if key not in self.paths}
        spelt = {(self.spellings or {}).get(key) or key: value for key, value in own.items()}
        return spelt if len(spelt) == len(own) else own


def column_key(name: str) -> str:
    """The spelling by which columns are matched: "Gold Label ", "gold-label" and "goldLabel" give "gold_label"."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip()
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name).casefold()


def role_of_column(key: str) -> str | None:
    """What a column's name suggests that it is, such as "a weight", if leaving it unused could change a result."""
    words = re.split(r"[\W\d_]+", key)
    return next((role for role, usual in _ROLE_WORDS.items() if any(word in usual for word in words)), None)


def nested_field(fields: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path such as `instances.0.output`, or None.

    A step is a key, an index (-1 is the last item), or a key of each item of a list, which gives a list.
    """
    value: Any = fields
    for step in column_key(path).split("."):
        value = _child(value, step)
    return value


def root_of(path: str) -> str:
    """The column in which a dotted path starts."""
    return column_key(path).partition(".")[0]


def nested_paths(fields: Mapping[str, Any]) -> list[str]:
    """The paths to a row's nested values, for a message. Of a list of objects, only the first is entered."""
    return [path for key, value in fields.items() for path in _leaf_paths(value, key) if path != key]


def with_nested_fields(rows: Iterable[Row], names: Iterable[str]) -> Iterator[Row]:
    """The rows, with a field for each of `names` that is a dotted path. A column with that exact name wins."""
    paths = sorted({column_key(name) for name in names if "." in name})
    if not paths:
        yield from rows
        return
    for row in rows:
        values = {path: nested_field(row.fields, path) for path in paths if path not in row.fields}
        found = {path: value for path, value in values.items() if value is not None}
        yield row._replace(fields={**row.fields, **found}, paths=tuple(found))


def fields_beside_paths(row: Row, used: Iterable[str]) -> dict[str, Any]:
    """The other fields of every object that the `used` dotted paths go through, by their own dotted paths."""
    paths = [path for path in used if path in row.paths]
    on_a_path = {prefix for path in paths for prefix in accumulate(path.split("."), "{}.{}".format)}
    beside: dict[str, Any] = {}
    for parent in sorted(on_a_path.difference(paths)):
        value = nested_field(row.fields, parent)
        # A step into a list is either an index or a key of each item.
        is_indexed = any(_INDEX.fullmatch(path.removeprefix(f"{parent}.")) for path in on_a_path)
        items = value if isinstance(value, list) and not is_indexed else [value]
        for item in items:
            if isinstance(item, Mapping):
                beside |= {f"{parent}.{column_key(str(key))}": each for key, each in item.items() if each is not None}
    return {path: value for path, value in beside.items() if path not in on_a_path}


def last_step(path: str) -> str:
    """The key at which a dotted path ends."""
    return path.rpartition(".")[2]


def _child(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        if step in value:
            return value[step]
        return next((item for key, item in value.items() if column_key(str(key)) == step), None)
    if not isinstance(value, list):
        return None
    if _INDEX.fullmatch(step):
        index = int(step.replace("_", "-"))
        return value[index] if -len(value) <= index < len(value) else None
    children = [_child(item, step) for item in value]
    return None if children and all(child is None for child in children) else children


def _leaf_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaf_paths(item, f"{path}.{key}")
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield from _leaf_paths(value[0], f"{path}.0")
    else:
        yield path


class Notices:
    """Logs what was guessed or left out while reading, once each, however many passes are made over a file.

    A message is also left out if `is_new` says that another reader has logged it.
    """

    def __init__(self, *, silent: bool = False, is_new: Callable[[str], bool] = lambda message: True) -> None:
        self._silent = silent
        self._is_new = is_new
        self._logged: set[str] = set()

    def info(self, message: str) -> None:
        self._log(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._log(logging.WARNING, message)

    def _log(self, level: int, message: str) -> None:
        if not self._silent and message not in self._logged and self._is_new(message):
            self._logged.add(message)
            logger.log(level, "%s", message)


class RowErrors:
    """Collects bad rows, so that one message lists several. Call `finish` after the last row.

    Skipping does not help where an entire file is misread: the few remaining rows would be misread too. So
    callers count the good rows with `add_good`, and a file with too few of them gets `advice` instead.
    The readers report their guesses to `notices`.
    """

    def __init__(self, skip_bad_rows: bool = False, notices: Notices | None = None, *, advice: str = _ADVICE) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.notices = notices or Notices()
        self.count = 0
        self._advice = advice
        self._first: list[str] = []
        self._files: defaultdict[str, _RowCounts] = defaultdict(_RowCounts)

    def add(self, place: Place | str, cause: str, *, field: str | None = None, is_blank: bool = False) -> None:
        """Record a row that the caller skips. `cause` completes a sentence that starts with the field, if any.

        A row that `is_blank` only lacks a value, which is no sign that its file is misread.
        """
        self.count += 1
        if isinstance(place, Place):
            self._files[place.source].bad += 1
            self._files[place.source].blank += is_blank
        if len(self._first) < ERRORS_SHOWN:
            subject = f'"{field}" ' if field else ""
            self._first.append(f"{place}: {subject}{cause.removesuffix('.')}.")
        if not self.skip_bad_rows and self.count >= ERRORS_BEFORE_STOPPING:
            raise self._error(f"at least {self.count}")

    def add_good(self, place: Place | str) -> None:
        if isinstance(place, Place):
            self._files[place.source].good += 1

    def counting_as_good(self, rows: Iterable[Row]) -> Iterator[Row]:
        """For a caller that has no checks of its own."""
        for row in rows:
            self.add_good(row.place)
            yield row

    def finish(self) -> None:
        """Raise if any row was bad, or, under `skip_bad_rows`, log how many were skipped."""
        if self.count and not self.skip_bad_rows:
            raise self._error(f"{self.count:,}")
        if self.count:
            lines = [f"Skipped {counted(self.count, 'bad row')}:", self._listing(), self._misread_advice()]
            self.notices.warning("\n".join(filter(None, lines)))

    def _error(self, how_many: str) -> UsageError:
        if self.count == 1:
            advice = self._misread_advice() or "Correct or remove the row, or pass --skip_bad_rows."
            return UsageError(f"{self._first[0]}\n{advice}")
        advice = self._misread_advice() or "Correct or remove them, or pass --skip_bad_rows."
        return UsageError(f"{how_many} rows cannot be used:\n{self._listing()}\n{advice}")

    def _misread_advice(self) -> str | None:
        for source, rows in self._files.items():
            if rows.suggest_misreading():
                fraction = f"{rows.bad:,} of {counted(rows.bad + rows.good, 'row')} read from {source}"
                return f"That is {fraction}, so the whole file may be misread. {self._advice}"
        return None

    def _listing(self) -> str:
        rest = [f"and {self.count - len(self._first):,} more."] if self.count > len(self._first) else []
        return "\n".join(f"  {line}" for line in self._first + rest)


@dataclass
class _RowCounts:
    """The counts of one file. The `blank` rows are among the `bad` ones."""

    good: int = 0
    bad: int = 0
    blank: int = 0

    def suggest_misreading(self) -> bool:
        malformed = self.bad - self.blank
        is_common = malformed >= ERRORS_SHOWN and malformed > _BAD_FRACTION_OF_A_MISREAD_FILE * (self.good + self.bad)
        is_most_of_a_small_file = malformed > max(self.good + self.blank, 2)
        return is_common or is_most_of_a_small_file or not self.good


def listed(items: Sequence[object], limit: int = 5) -> str:
    """The first few of some names, for a message."""
    shown = ", ".join(map(str, items[:limit]))
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 row", "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
