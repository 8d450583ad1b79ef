"""Times a trainer's steps, then profiles one more. This code measures both ds-finetune and the baseline."""

import gc
import gzip
import json
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.runner import CaseFailed, Note
from benchmarks.gpu.workload import Rows, tokens_of
from engines.system.memory import peak_memory_bytes

_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize")
_KERNELS_KEPT = 30


class Measured(Exception):
    """Ends a run before it saves its model."""


class Meter:
    """Call `after_step` after each step. It raises `Measured` after the last."""

    def __init__(
        self, device: str, steps: Sequence[Rows], warmup: int, note: Note, *, profiles: bool, trace: Path | None = None
    ) -> None:
        """With `profiles`, the last of the steps is profiled and not timed. `trace` keeps that profile."""
        self._device, self._warmup, self._note, self._profiles, self._trace = device, warmup, note, profiles, trace
        self._tokens = [sum(map(tokens_of, rows)) for rows in steps[: -1 if profiles else None]]
        self._losses: list[float] = []
        self._profiler: Any = None
        release_memory()
        self._marks = [time.perf_counter()]

    def after_step(self, loss: float | None, chosen_logps: float | None = None) -> None:
        """DPO's first loss is log 2 for any model, so its first `chosen_logps` is kept to compare trainers by."""
        if self._profiler is not None:
            self._note_profile()
            raise Measured
        if self._device == "cuda":
            torch.cuda.synchronize()
        self._marks.append(time.perf_counter())
        if loss is None or not math.isfinite(loss):
            raise CaseFailed(f"the loss of step {len(self._losses) + 1} is not finite")
        if chosen_logps is not None and not self._losses:
            self._note(first_chosen_logps=chosen_logps)
        self._losses.append(loss)
        if len(self._losses) < len(self._tokens):
            return
        # Before the profiler starts, which may crash where its library does not suit the driver.
        self._note_times()
        if not self._profiles:
            raise Measured
        activities = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(
            activities=[activities.CUDA if self._device == "cuda" else activities.CPU]
        )
        self._profiler.start()

    def _note_times(self) -> None:
        seconds = [end - start for start, end in zip(self._marks, self._marks[1:], strict=False)]
        speeds = [tokens / took for tokens, took in zip(self._tokens, seconds, strict=True)][self._warmup :]
        self._note(
            tokens_per_second=statistics.median(speeds),
            median_step_seconds=statistics.median(seconds[self._warmup :]),
            startup_seconds=sum(seconds[: self._warmup]),
            step_seconds=[round(took, 4) for took in seconds],
            losses=self._losses,
            peak_bytes=peak_memory_bytes(torch.device(self._device)),
        )

    def _note_profile(self) -> None:
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            trace = path.read_bytes()
        events = json.loads(trace.decode(errors="replace"), strict=False)["traceEvents"]
        self._note(**summarise(events, "kernel" if self._device == "cuda" else "cpu_op"))
        if self._trace is not None:
            self._trace.write_bytes(gzip.compress(trace, compresslevel=4))


def summarise(events: Sequence[Mapping[str, Any]], kernel_category: str) -> dict[str, Any]:
    """A step's kernels and waits, from the events of its Chrome trace."""
    calls, seconds = Counter[str](), dict[str, float]()
    for event in events:
        if event.get("cat") == kernel_category:
            calls[event["name"]] += 1
            seconds[event["name"]] = seconds.get(event["name"], 0) + event["dur"] / 1e6
    if not calls:
        return {"profile_missing": True}
    runtime = [event for event in events if event.get("cat") == "cuda_runtime"]
    waits = [event["name"] for event in sorted(runtime, key=lambda event: event["ts"]) if event["name"] in _WAITS]
    # The profiler itself waits for the device as it stops.
    if waits[-1:] == ["cudaDeviceSynchronize"]:
        waits.pop()
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_KERNELS_KEPT]
    return {
        "kernels": calls.total(),
        "waits": len(waits),
        "kernel_seconds": sum(seconds.values()),
        "slowest_kernels": [[name[:200], calls[name], seconds[name]] for name in slowest],
    }


def release_memory() -> None:
    """Free memory and reset the peak, so that the next peak is not that of an earlier model."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
