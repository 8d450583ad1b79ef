"""A run's status, results and metrics, read back from its output folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engines.errors import UsageError
from engines.storage.run_folder import COMPLETIONS_FILE, RESULTS_FILE, STATUS_FILE, RunFolder

Record = dict[str, Any]


@dataclass(frozen=True)
class History:
    path: Path
    status: Record
    results: Record
    """Empty unless the run has finished."""
    completions: Record
    steps: list[Record]
    """The steps' lines of metrics.jsonl, each with its throughput and peak memory if those were recorded."""
    evaluations: list[Record]
    checkpoints: list[int]
    """The steps that were saved, whether or not their checkpoints are still kept."""
    resumes: dict[int, str]
    """The layout of each resume, by the step that it resumed from."""
    changes: dict[int, str]
    """What each resume changed in the run, if anything."""
    damaged_lines: tuple[int, ...]
    """The numbers of the lines of metrics.jsonl that could not be read."""

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        status, results, completions = (
            _read_object(run, name) for name in (STATUS_FILE, RESULTS_FILE, COMPLETIONS_FILE)
        )
        lines, damaged_lines = run.metrics.read_with_damage()
        events: dict[str, dict[int, Record]] = {"step": {}, "checkpoint": {}, "resume": {}}
        for event in run.events.read():
            kind = str(event.pop("event", ""))
            if kind in events:
                events[kind][event["step"]] = event
        return cls(
            run.path,
            status,
            results,
            completions,
            steps=[line | events["step"].get(line["step"], {}) for line in lines if "loss" in line],
            evaluations=[line for line in lines if "loss" not in line],
            checkpoints=sorted({*events["checkpoint"], *run.checkpoint_steps()}),
            resumes={step: event.get("layout", "an unknown layout") for step, event in events["resume"].items()},
            changes={step: event["changes"] for step, event in events["resume"].items() if event.get("changes")},
            damaged_lines=damaged_lines,
        )

    @property
    def settings(self) -> Record:
        return self.status.get("settings", {})

    @property
    def flags(self) -> Record:
        """A job's flags that are not settings. Runs from Python, and those of earlier releases, have none."""
        return self.status.get("flags", {})


def _read_object(run: RunFolder, name: str) -> Record:
    record = run.read_json(name) or {}
    if not isinstance(record, dict):
        raise UsageError(f"{run.path / name} is damaged: it holds no JSON object. Remove it.")
    return record
