"""Rows that a command writes for its user: CSV, TSV or JSON Lines."""

import csv
import io
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from engines.errors import UsageError
from engines.system import atomic
from engines.system.terminal import printable

logger = logging.getLogger(__name__)

WriteRow = Callable[[Mapping[str, Any]], None]

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json"}
# Some spreadsheets skip leading space, and accept the full-width forms of these signs too. A sign alone is text.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]\s*\S")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def format_for(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise UsageError(f"--output_file {path} must be a file that ends in {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


def added_columns(names: Iterable[str], own: Sequence[str]) -> list[str]:
    """Return `names`, made unique among themselves and the input's `own` columns, which may be an earlier output."""
    taken = dict.fromkeys(own)
    for name in names:
        while name in taken:
            name += "_2"
        taken[name] = None
    return list(taken)[len(own) :]


@contextmanager
def table_writer(path: Path | None, kind: str, columns: Sequence[str]) -> Iterator[WriteRow]:
    """Yield a function that writes rows to a file, atomically, or to standard output if `path` is None."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        yield _writer(sys.stdout, kind, columns)
        sys.stdout.flush()
        return
    scratch = path.with_name(atomic.scratch_name(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another place.") from error
    try:
        # As a decorator, so that an error in the caller's own work is not mistaken for a failed write.
        yield atomic.writing(str(path))(_writer(file, kind, columns))
        with atomic.writing(str(path)):
            file.close()
            atomic.sync(scratch)
            atomic.publish(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
        with suppress(OSError):
            file.close()


def _writer(file: TextIO, kind: str, columns: Sequence[str]) -> WriteRow:
    # In a file or a pipe the rows are data, and stay as they are.
    shown: Callable[[str], str] = printable if file.isatty() else str
    if kind == "json":
        return lambda row: print(shown(_as_json(row)), file=file, flush=file is sys.stdout)
    table = csv.writer(file, delimiter="\t" if kind == "tsv" else ",")
    has_warned = False

    def as_cell(value: Any) -> str:
        nonlocal has_warned
        if value is None:
            return ""
        text = shown(_as_json(value) if isinstance(value, list | dict) else str(value))
        if not _FORMULA.match(text) or _NUMBER.fullmatch(text.strip(" ")):
            return text
        if not has_warned:
            has_warned = True
            logger.warning(
                "Cells such as %.40r get an apostrophe before them, so that no spreadsheet runs them as formulas. "
                "An --output_file that ends in .jsonl keeps them as they are.",
                text,
            )
        return f"'{text}"

    table.writerow(map(as_cell, columns))
    return lambda row: table.writerow(as_cell(row.get(column)) for column in columns)


def _as_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is how pandas writes a missing value."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
