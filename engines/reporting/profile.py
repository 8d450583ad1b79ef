"""Records a few steps, and writes them as one Chrome trace with a row for each rank."""

import json
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from engines import durable
from engines.checkpoint.counterpart import Counterpart
from engines.reporting.timeline import Timeline
from engines.run_folder import RunFolder
from engines.settings import Settings

logger = logging.getLogger(__name__)

TRACE_FILE = "trace.json"

_KINDS = ("compute", "send", "receive", "wait", "data")
_ANCHOR = "clock anchor"
_OPERATORS_SHOWN = 8

Recorded = dict[str, Any]
"""`events` in Chrome's form, in microseconds of one process's `time.perf_counter`; and the seconds that
went to each of the `kinds`, and to each of torch's `operators`."""


class Recording:
    """One process's, from now until `finish`."""

    def __init__(self, timeline: Timeline, device: torch.device, *, is_full: bool) -> None:
        self._timeline, self._on_gpu, self._profiler = timeline, device.type == "cuda", None
        if is_full:
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * self._on_gpu])
            self._profiler.start()
            # torch's profiler has a clock of its own. This moment is known on both.
            with torch.profiler.record_function(_ANCHOR):
                self._anchor = time.perf_counter()
        timeline.events = []

    def finish(self) -> Recorded:
        spans, self._timeline.events = self._timeline.events or [], None
        events = [
            {
                "ph": "X",
                "cat": span.kind,
                "name": span.name if span.micro_batch is None else f"{span.name} {span.micro_batch}",
                "ts": span.start * 1e6,
                "dur": (span.end - span.start) * 1e6,
                "tid": 0,
                "args": {} if span.micro_batch is None else {"micro_batch": span.micro_batch},
            }
            for span in spans
        ]
        kinds = {kind: sum(span.own_seconds for span in spans if span.kind == kind) for kind in _KINDS}
        if self._profiler is None:
            return {"events": events, "kinds": kinds, "operators": {}}
        self._profiler.stop()
        own_time = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        operators = {each.key: getattr(each, own_time) / 1e6 for each in self._profiler.key_averages()}
        return {"events": events + self._operator_events(self._profiler), "kinds": kinds, "operators": operators}

    def abandon(self) -> None:
        self._timeline.events = None
        if self._profiler is not None:
            self._profiler.stop()

    def _operator_events(self, profiler: Any) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, TRACE_FILE)))
            events = json.loads(path.read_text(errors="replace"))["traceEvents"]
        events = [event for event in events if event["ph"] == "X" and event.get("cat") != "Trace"]
        anchor = next(event for event in events if event["name"] == _ANCHOR)
        shift, threads = self._anchor * 1e6 - anchor["ts"] - anchor["dur"] / 2, dict[Any, int]()
        return [
            {key: event[key] for key in ("ph", "cat", "name", "dur")}
            | {"ts": event["ts"] + shift, "tid": threads.setdefault((event["pid"], event["tid"]), len(threads) + 1)}
            for event in events
            if event is not anchor
        ]


class Profiler:
    """Collective. A process's first step is slow for reasons of its own, and is left out if there is another."""

    def __init__(
        self, settings: Settings, run: RunFolder, timeline: Timeline, counterpart: Counterpart, name: str
    ) -> None:
        self._settings, self._run, self._timeline, self._counterpart = settings, run, timeline, counterpart
        self._name = name
        self._recording: Recording | None = None
        self._seen = self._recorded = 0

    @contextmanager
    def step(self, number: int, *, is_last: bool) -> Iterator[None]:
        if self._settings.profile and not self._recorded and (self._seen or is_last):
            is_full = self._settings.profile_mode == "full"
            self._counterpart.start_recording(is_full=is_full)
            self._recording = Recording(self._timeline, self._run.world.device, is_full=is_full)
        self._seen += 1
        try:
            with self._timeline.span("step", f"step {number}"):
                yield
        except BaseException:
            if self._recording is not None:
                self._recording.abandon()
            raise
        self._recorded += self._recording is not None
        if self._recorded == self._settings.profile_steps or is_last:
            self.finish()

    def finish(self) -> None:
        """Write what has been recorded, if anything has."""
        if self._recording is None:
            return
        recording, self._recording, world = self._recording, None, self._run.world
        mine, met = recording.finish(), self._meeting_time()
        rows = dict(world.gather_on_main([self._name, shifted(mine, -met)]))
        rows |= {name: shifted(theirs, -met) for name, theirs in self._counterpart.finish_recording().items()}
        with self._run.on_main(TRACE_FILE):
            if world.is_main:
                durable.write_json(self._run.path / TRACE_FILE, _trace(rows), indent=None)
                logger.info("%s\nOpen %s in Perfetto.", _summary(rows, self._recorded), self._run.path / TRACE_FILE)

    def _meeting_time(self) -> float:
        """Machines' clocks differ, but ranks leave a collective at the same moment, to within the network's delay."""
        for _ in range(3):
            self._run.world.sum([0])
        return time.perf_counter()


def shifted(recorded: Recorded, seconds: float) -> Recorded:
    return recorded | {"events": [event | {"ts": event["ts"] + seconds * 1e6} for event in recorded["events"]]}


def _trace(rows: Mapping[str, Recorded]) -> dict[str, Any]:
    first = min(event["ts"] for recorded in rows.values() for event in recorded["events"])
    events = []
    for pid, (name, recorded) in enumerate(rows.items()):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": 0, "args": {"name": "steps"}})
        events += [event | {"pid": pid, "ts": event["ts"] - first} for event in recorded["events"]]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _summary(rows: Mapping[str, Recorded], steps: int) -> str:
    width = max(map(len, rows))
    total = sum(event["dur"] for event in next(iter(rows.values()))["events"] if event["cat"] == "step") / 1e6
    lines = [
        f"Where the time went, in {steps} step{'s' * (steps > 1)} of {total / steps:.3f} s:",
        " " * (width + 2) + "".join(f"{kind:>9}" for kind in (*_KINDS, "other")),
    ]
    operators = Counter[str]()
    for name, recorded in rows.items():
        shares = [recorded["kinds"][kind] / total for kind in _KINDS]
        lines.append(f"  {name:{width}}" + "".join(f"{share:9.1%}" for share in (*shares, max(1 - sum(shares), 0))))
        operators.update(recorded["operators"])
    if operators:
        lines.append("The operators' own time, over all ranks:")
        lines += [f"  {own / operators.total():6.1%}  {name}" for name, own in operators.most_common(_OPERATORS_SHOWN)]
    return "\n".join(lines)
