"""Rows that a command writes for its user: CSV, TSV or JSON Lines."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from engines import durable
from engines.errors import UsageError

FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json"}

WriteRow = Callable[[Mapping[str, Any]], None]

# Some spreadsheets pass over leading space, and take the full-width forms of these signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@contextmanager
def table_writer(path: Path | None, kind: str, columns: Sequence[str]) -> Iterator[WriteRow]:
    """To a file, which appears whole or not at all; or, with no path, to the standard output."""
    if path is None:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        yield _writer(sys.stdout, kind, columns)
        sys.stdout.flush()
        return
    scratch = path.with_name(durable.scratch_name(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another place.") from error
    try:
        # As a decorator, so that an error in the caller's own work is not taken for a failed write.
        yield durable.writing(str(path))(_writer(file, kind, columns))
        with durable.writing(str(path)):
            file.close()
            durable.sync(scratch)
            durable.publish(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
        with suppress(OSError):
            file.close()


def _writer(file: TextIO, kind: str, columns: Sequence[str]) -> WriteRow:
    if kind == "json":
        return lambda row: print(_as_json(row), file=file)
    table = csv.writer(file, delimiter="\t" if kind == "tsv" else ",")
    table.writerow(map(_as_cell, columns))
    return lambda row: table.writerow(_as_cell(row.get(column)) for column in columns)


def _as_cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = "" if value is None else _as_json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")) else text


def _as_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is how pandas writes a missing value."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
