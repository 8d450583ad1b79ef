"""Puts what happens in a run on record: in its folder, and with its trackers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.memory import peak_memory_bytes
from engines.reporting.trackers import Trackers
from engines.run_folder import RunFolder


@dataclass(frozen=True)
class Journal:
    """Every call is collective, and rank 0 writes.

    Times and memory go to events.jsonl, so that metrics.jsonl is the same for the same run on any machine.
    """

    run: RunFolder
    trackers: Trackers

    def step(self, record: Mapping[str, Any], seconds: float, examples: int, *, is_last: bool) -> None:
        world = self.run.world
        pace = {"samples_per_second": examples / seconds}
        pace |= {"tokens_per_second": record["tokens"] / seconds} if record["tokens"] else {}
        pace |= {"peak_memory_bytes": int(world.max([peak_memory_bytes(world.device)])[0])}
        with self.run.on_main(self.run.metrics.path.name):
            if world.is_main:
                self.run.metrics.append(record)
                self.run.events.append({"step": record["step"], "event": "step", **pace})
        self.trackers.send("train", {**record, **pace}, is_last=is_last)

    def evaluation(self, record: Mapping[str, Any]) -> None:
        with self.run.on_main(self.run.metrics.path.name):
            if self.run.world.is_main:
                self.run.metrics.append(record)
        self.trackers.send("eval", record)

    def event(self, name: str, step: int, **details: str) -> None:
        with self.run.on_main(self.run.events.path.name):
            if self.run.world.is_main:
                self.run.events.append({"step": step, "event": name, **details})

    def finish(self, figures: Mapping[str, Any]) -> None:
        if scores := {name: value for name, value in figures.items() if name.startswith("test_")}:
            self.trackers.send("test", {"step": figures["step"], **scores})
