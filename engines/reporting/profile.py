"""Records a few steps, and writes them as one Chrome trace with a row for each rank."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from engines.backends.remote import RemoteSide
from engines.reporting.recording import KINDS, Recorded, Recording, shifted
from engines.settings import Settings
from engines.storage.run_folder import RunFolder
from engines.system import atomic
from engines.system.timeline import Timeline

logger = logging.getLogger(__name__)

TRACE_FILE = "trace.json"

_OPERATORS_SHOWN = 8


class Profiler:
    """Collective. The first step of a process is unusually slow, so it is recorded only if it is also the last."""

    def __init__(
        self, settings: Settings, run: RunFolder, timeline: Timeline, remote_side: RemoteSide, name: str
    ) -> None:
        self._settings, self._run, self._timeline, self._remote_side = settings, run, timeline, remote_side
        self._name = name
        self._recording: Recording | None = None
        self._seen = self._recorded = 0

    @contextmanager
    def step(self, number: int, *, is_last: bool) -> Iterator[None]:
        if self._settings.profile and not self._recorded and (self._seen or is_last):
            is_full = self._settings.profile_mode == "full"
            self._remote_side.start_recording(is_full=is_full)
            self._recording = Recording(self._timeline, self._run.world.device, is_full=is_full)
        self._seen += 1
        with self._timeline.span("step", f"step {number}"):
            yield
        if self._recording is not None:
            self._recorded += 1
        if self._recorded == self._settings.profile_steps or is_last:
            self.finish()

    def finish(self) -> None:
        """Write what has been recorded, if anything has."""
        if self._recording is None:
            return
        recording, self._recording, world = self._recording, None, self._run.world
        local, origin = recording.finish(), self._synchronized_time()
        rows = dict(world.gather_on_main([self._name, shifted(local, -origin)]))
        rows |= {name: shifted(remote, -origin) for name, remote in self._remote_side.finish_recording().items()}
        with self._run.on_main(TRACE_FILE):
            if world.is_main:
                atomic.write_json(self._run.path / TRACE_FILE, _trace(rows), indent=None)
                logger.info("%s\nOpen %s in Perfetto.", _summary(rows, self._recorded), self._run.path / TRACE_FILE)

    def close(self) -> None:
        """Stop recording, so that a failed run does not leave torch's profiler on in the caller's process."""
        if self._recording is not None:
            self._recording.stop()

    def _synchronized_time(self) -> float:
        """Return this rank's clock at a common moment.

        Machines' clocks differ, but ranks leave a collective together, to within the network's latency.
        """
        for _ in range(3):
            self._run.world.sum([0])
        return time.perf_counter()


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
    noun = "steps" if steps > 1 else "step"
    lines = [
        f"Where the time went, in {steps} {noun} of {total / steps:.3f} s:",
        " " * (width + 2) + "".join(f"{kind:>9}" for kind in (*KINDS, "other")),
    ]
    operators = Counter[str]()
    for name, recorded in rows.items():
        shares = [recorded["kinds"][kind] / total for kind in KINDS]
        lines.append(f"  {name:{width}}" + "".join(f"{share:9.1%}" for share in (*shares, max(1 - sum(shares), 0))))
        operators.update(recorded["operators"])
    if operators:
        lines.append("The operators' own time, over all ranks:")
        lines += [f"  {own / operators.total():6.1%}  {name}" for name, own in operators.most_common(_OPERATORS_SHOWN)]
    return "\n".join(lines)
