"""Logs a run's metrics and events to its output folder and to its trackers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.reporting.trackers import Trackers
from engines.storage.run_folder import RunFolder
from engines.system import atomic
from engines.system.memory import peak_memory_bytes


class StepStats(NamedTuple):
    """The duration, size and memory use of one step, over all ranks."""

    seconds: float
    examples: int
    peak_memory_bytes: int
    """The maximum over the ranks at their last all-reduce, which is before the optimizer update."""


@dataclass(frozen=True)
class MetricsLogger:
    """Every rank calls each method, and rank 0 writes.

    Times and memory go to events.jsonl, so that metrics.jsonl is the same for the same run on any machine.
    """

    run: RunFolder
    trackers: Trackers

    def step(self, record: Mapping[str, Any], stats: StepStats, *, is_last: bool) -> None:
        """Log a step. Unlike the other methods it is not collective, so the caller must tell all ranks if it fails."""
        run = self.run
        if not run.world.is_main:
            return
        metrics = {"samples_per_second": stats.examples / stats.seconds}
        if record["tokens"]:
            metrics["tokens_per_second"] = record["tokens"] / stats.seconds
        metrics["peak_memory_bytes"] = max(stats.peak_memory_bytes, peak_memory_bytes(run.world.device))
        with atomic.writing(f"{run.metrics.path.name} in {run.path}"):
            run.metrics.append(record)
            run.events.append({"step": record["step"], "event": "step", **metrics})
        self.trackers.send("train", {**record, **metrics}, is_last=is_last)

    def evaluation(self, record: Mapping[str, Any]) -> None:
        with self.run.on_main(self.run.metrics.path.name):
            if self.run.world.is_main:
                self.run.metrics.append(record)
        self.trackers.send("eval", record)

    def event(self, name: str, step: int, **details: str) -> None:
        with self.run.on_main(self.run.events.path.name):
            if self.run.world.is_main:
                self.run.events.append({"step": step, "event": name, **details})

    def finish(self, metrics: Mapping[str, Any]) -> None:
        if test_metrics := {name: value for name, value in metrics.items() if name.startswith("test_")}:
            self.trackers.send("test", {"step": metrics["step"], **test_metrics})
