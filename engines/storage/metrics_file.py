"""metrics.jsonl: a line for every step and every evaluation, each there once however often the run is resumed."""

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
    """Another file of lines that each have a `step` can be kept the same way."""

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
        """The records, and the numbers of the lines that are none. Those stay in the file, and fail nothing.

        A live run, or a killed one, may have written only a part of its last line, which is no damage.
        """
        *lines, _ = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        records = list(map(_record, lines))
        if damaged := tuple(number for number, record in enumerate(records, start=1) if record is None):
            _warn_once(self.path, damaged)
        return list(filter(None, records)), damaged

    def rewind(self, step: int, *, keep_its_evaluation: bool) -> None:
        """Drop what came after a checkpoint, reading back from the end: a long run costs no more than a short one."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            # A cut in power can leave anything in the part that was not yet forced to the disk.
            damaged = int(end < len(content))
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if (record := _record(content[start:end])) is None:
                    damaged += 1
                elif _came_by(record, step, keep_its_evaluation):
                    break
                end = start
        if damaged:
            logger.warning("%s ends with damaged lines, which are dropped: %d.", self.path, damaged)
        os.truncate(self.path, end)


def finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so such a figure is null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures.items()}


@functools.cache
def _warn_once(path: Path, lines: tuple[int, ...]) -> None:
    """A run reads its history back several times."""
    numbers = ", ".join(map(str, lines))
    logger.warning("%s has damaged lines, which the report and the trackers leave out: %.200s.", path, numbers)


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (RecursionError, ValueError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    return record if all(isinstance(record.get(name), int | float | None) for name in _NUMBERS) else None


def _came_by(record: dict[str, Any], step: int, keep_its_evaluation: bool) -> bool:
    return record["step"] < step or (record["step"] == step and (keep_its_evaluation or "loss" in record))
