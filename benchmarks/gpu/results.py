"""The one file of results. Each line is on disk before the work continues, so that a crash loses none."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE_NAME = "results.jsonl"

Record = dict[str, Any]


@dataclass(frozen=True)
class Results:
    path: Path

    def append(self, case: str, **fields: Any) -> None:
        # One write, since cases run side by side. Its first newline ends a line that a crash may have torn.
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps({'case': case, **fields})}".encode())
            os.fsync(file.fileno())

    def latest(self) -> dict[str, Record]:
        """The lines of each case's last attempt, merged."""
        if not self.path.exists():
            return {}
        records: dict[str, Record] = {}
        for line in self.path.read_text().splitlines():
            with suppress(json.JSONDecodeError):
                fields = json.loads(line)
                if fields.get("status") == "started":
                    records[fields["case"]] = {}
                records.setdefault(fields["case"], {}).update(fields)
        return records
