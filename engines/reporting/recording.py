"""Records a few steps of one process as the events of a Chrome trace."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from engines.system.timeline import Timeline

KINDS = ("compute", "send", "receive", "wait", "data")

_ANCHOR = "clock anchor"

Recorded = dict[str, Any]
"""A recording as JSON. `events` are timed in microseconds of the process's `time.perf_counter`. `kinds` and
`operators` have the seconds spent in each kind of span and in each torch operator."""


class Recording:
    """Records from its creation until `finish`. What happens between steps, such as an evaluation, is left out."""

    def __init__(self, timeline: Timeline, device: torch.device, *, is_full: bool) -> None:
        self._timeline, self._on_gpu, self._profiler = timeline, device.type == "cuda", None
        if is_full:
            activities = [torch.profiler.ProfilerActivity.CPU]
            if self._on_gpu:
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._profiler = torch.profiler.profile(activities=activities)
            self._profiler.start()
            # This mark aligns our clock with the profiler's own. It is made twice because the first mark is slow.
            for _ in range(2):
                with torch.profiler.record_function(_ANCHOR):
                    self._anchor = time.perf_counter()
        timeline.events = []

    def finish(self) -> Recorded:
        spans = self._timeline.events or []
        self.stop()
        steps = [span for span in spans if span.kind == "step"]

        def is_in_a_step(moment: float) -> bool:
            return any(step.start <= moment <= step.end for step in steps)

        spans = [span for span in spans if is_in_a_step(span.start)]
        events = [_event(span.kind, span.name, span.start, span.end, 0, span.micro_batch) for span in spans]
        kinds = {kind: sum(span.own_seconds for span in spans if span.kind == kind) for kind in KINDS}
        calls, operators = self._operators(is_in_a_step) if self._profiler else ([], {})
        return {"events": events + calls, "kinds": kinds, "operators": operators}

    def stop(self) -> None:
        self._timeline.events = None
        if self._profiler is not None:
            self._profiler.stop()

    def _operators(self, is_wanted: Callable[[float], bool]) -> tuple[list[dict[str, Any]], dict[str, float]]:
        assert self._profiler is not None
        calls, events, rows = self._profiler.events(), [], dict[Any, int]()
        anchor = [call.time_range for call in calls if call.name == _ANCHOR][-1]
        shift, seconds = self._anchor - (anchor.start + anchor.end) / 2e6, defaultdict[str, float](float)
        for call in calls:
            start, end = call.time_range.start / 1e6 + shift, call.time_range.end / 1e6 + shift
            if is_wanted(start):
                is_kernel = call.device_type != torch.autograd.DeviceType.CPU
                row = rows.setdefault((is_kernel, call.thread, call.is_async), len(rows) + 1)
                events.append(_event("kernel" if is_kernel else "operator", call.name, start, end, row))
                if is_kernel == self._on_gpu:
                    seconds[call.name] += end - start if is_kernel else call.self_cpu_time_total / 1e6
        return events, seconds


def shifted(recorded: Recorded, seconds: float) -> Recorded:
    return recorded | {"events": [event | {"ts": event["ts"] + seconds * 1e6} for event in recorded["events"]]}


def _event(kind: str, name: str, start: float, end: float, row: int, micro_batch: int | None = None) -> dict[str, Any]:
    event = {"ph": "X", "cat": kind, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "tid": row}
    if micro_batch is None:
        return event
    return event | {"name": f"{name} {micro_batch}", "args": {"micro_batch": micro_batch}}
