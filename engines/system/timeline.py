"""Records timed spans of a rank's work for the profiler. It costs nothing while it is not recording."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch

Kind = Literal["compute", "send", "receive", "wait", "data", "step"]


class Event(NamedTuple):
    """One recorded span. `start` and `end` come from `time.perf_counter`."""

    kind: Kind
    name: str
    micro_batch: int | None
    start: float
    end: float
    own_seconds: float
    """The duration, excluding nested events."""


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.events: list[Event] | None = None
        """None while it is not recording."""

    def span(self, kind: Kind, name: str, micro_batch: int | None = None) -> AbstractContextManager[None]:
        return nullcontext() if self.events is None else self._recording(self.events, kind, name, micro_batch)

    @contextmanager
    def _recording(self, events: list[Event], kind: Kind, name: str, micro_batch: int | None) -> Iterator[None]:
        start, earlier = time.perf_counter(), len(events)
        yield
        if self._device.type == "cuda":
            # Otherwise a kernel's time would be attributed to whatever next waits for it.
            torch.cuda.current_stream(self._device).synchronize()
        end, nested = time.perf_counter(), sum(event.own_seconds for event in events[earlier:])
        events.append(Event(kind, name, micro_batch, start, end, end - start - nested))
