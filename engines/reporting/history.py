"""All that a run's folder says of the run, read back."""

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
    answers: Record
    steps: list[Record]
    """The steps' lines of metrics.jsonl, each with its speed and memory if those are on record."""
    evaluations: list[Record]
    checkpoints: list[int]
    """The steps that were saved, whether or not their checkpoints are still kept."""
    resumes: dict[int, str]
    """The layout on which the run went on, by the step that it went on from."""
    changes: dict[int, str]
    """What such a resume changed in the run, if anything."""
    damaged_lines: tuple[int, ...]
    """The numbers of the lines of metrics.jsonl that could not be read."""

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        status, results, answers = (_object(run, name) for name in (STATUS_FILE, RESULTS_FILE, COMPLETIONS_FILE))
        lines, damaged_lines = run.metrics.read_with_damage()
        events: dict[str, dict[int, Record]] = {"step": {}, "checkpoint": {}, "resume": {}}
        for event in run.events.read():
            events.get(str(event.pop("event", "")), {})[event["step"]] = event
        return cls(
            run.path,
            status,
            results,
            answers,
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


def _object(run: RunFolder, name: str) -> Record:
    if not isinstance(record := run.read_json(name) or {}, dict):
        raise UsageError(f"{run.path / name} is damaged: it holds no JSON object. Remove it.")
    return record
