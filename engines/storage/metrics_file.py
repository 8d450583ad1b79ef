"""metrics.jsonl: exactly one line for each step and each evaluation, however often the run is resumed."""

import functools
import json
import logging
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines.system import atomic

logger = logging.getLogger(__name__)

_NUMBERS = ("loss", "epoch")


class MetricsFile:
    """A JSON Lines file in which every record has a `step`. events.jsonl is one too."""

    def __init__(self, folder: Path, name: str = "metrics.jsonl") -> None:
        self.path = folder / name

    def append(self, record: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def sync(self) -> None:
        if self.path.exists():
            atomic.sync(self.path)

    def read(self) -> list[dict[str, Any]]:
        return self.read_with_damage()[0]

    def read_with_damage(self) -> tuple[list[dict[str, Any]], tuple[int, ...]]:
        """Return the records, and the numbers of the damaged lines, which stay in the file and cause no error.

        A running or killed job may have written only part of its last line. That does not count as damage.
        """
        if not self.path.exists():
            return [], ()
        *lines, _ = self.path.read_bytes().split(b"\n")
        records = list(map(_parse_record, lines))
        if damaged := tuple(number for number, record in enumerate(records, start=1) if record is None):
            _warn_once(self.path, damaged)
        return list(filter(None, records)), damaged

    def rewind(self, step: int, *, keep_its_evaluation: bool) -> None:
        """Drop the records after a checkpoint. It reads backwards, so the cost does not grow with the run's length."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            # A power failure can leave anything in the part that was not yet flushed to disk.
            damaged = int(end < len(content))
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if (record := _parse_record(content[start:end])) is None:
                    damaged += 1
                elif _is_kept(record, step, keep_its_evaluation):
                    break
                end = start
        if damaged:
            logger.warning("%s ends with damaged lines, which are dropped: %d.", self.path, damaged)
        os.truncate(self.path, end)


def finite(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}


@functools.cache
def _warn_once(path: Path, lines: tuple[int, ...]) -> None:
    """Warn of damaged lines. It is cached because a run reads its history several times."""
    numbers = ", ".join(map(str, lines))
    logger.warning("%s has damaged lines, which the report and the trackers leave out: %.200s.", path, numbers)


def _parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (RecursionError, ValueError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    return record if all(isinstance(record.get(name), int | float | None) for name in _NUMBERS) else None


def _is_kept(record: dict[str, Any], step: int, keep_its_evaluation: bool) -> bool:
    return record["step"] < step or (record["step"] == step and (keep_its_evaluation or "loss" in record))
