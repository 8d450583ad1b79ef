"""metrics.jsonl: a line for every step and every evaluation, each there once however often the run is resumed."""

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines import durable


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"

    def append(self, record: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def sync(self) -> None:
        if self.path.exists():
            durable.sync(self.path)

    def read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        with self.path.open() as file:
            return [json.loads(line) for line in file]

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


def _came_by(line: bytes, step: int, keep_its_evaluation: bool) -> bool:
    try:
        record = json.loads(line)
    except ValueError:
        # A cut in power can leave anything in the part that was not yet forced to the disk.
        return False
    return record["step"] < step or (record["step"] == step and (keep_its_evaluation or "loss" in record))
