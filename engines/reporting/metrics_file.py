"""metrics.jsonl: a line for every step and every evaluation, each there once however often the run is resumed."""

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines import durable
from engines.errors import UsageError


class MetricsFile:
    """Another file of lines that each have a `step` can be kept the same way."""

    def __init__(self, folder: Path, name: str = "metrics.jsonl") -> None:
        self.path = folder / name

    def append(self, record: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def sync(self) -> None:
        if self.path.exists():
            durable.sync(self.path)

    def read(self) -> list[dict[str, Any]]:
        """A live run, or a killed one, may have written only a part of its last line, which is left out."""
        *lines, _ = self.path.read_bytes().split(b"\n") if self.path.exists() else [b""]
        records = list(map(_record, lines))
        if None in records:
            raise UsageError(f"{self.path}, line {records.index(None) + 1}: not a record of a step. Remove the line.")
        return list(filter(None, records))

    def rewind(self, step: int, *, keep_its_evaluation: bool) -> None:
        """Drop what came after a checkpoint, reading back from the end: a long run costs no more than a short one."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if _came_by(content[start:end], step, keep_its_evaluation):
                    break
                end = start
        os.truncate(self.path, end)


def finite(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so such a figure is null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in figures.items()}


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _came_by(line: bytes, step: int, keep_its_evaluation: bool) -> bool:
    # A cut in power can leave anything in the part that was not yet forced to the disk.
    if (record := _record(line)) is None:
        return False
    return record["step"] < step or (record["step"] == step and (keep_its_evaluation or "loss" in record))
