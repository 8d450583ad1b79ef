"""Signals and timers that ask a run to save or to stop, synchronized across the ranks."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from engines.distributed.world import World
from engines.settings import Settings

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
DEADLINE_SIGNAL = signal.SIGALRM
"""A run that stops for its deadline reports this signal, so that it has an exit status of its own."""

_ASSUMED_SAVE_BYTES_PER_SECOND = 250e6
_SLURM_SLACK_SECONDS = 60
_OUTPUT_DESCRIPTORS = (1, 2)


@dataclass(frozen=True)
class InterruptRequest:
    stop_signal: int
    """0 if the run should continue."""
    save_is_due: bool

    @property
    def cause(self) -> str:
        """Completes "The run was stopped by ..."."""
        return "its time limit" if self.stop_signal == DEADLINE_SIGNAL else signal.Signals(self.stop_signal).name


class Interrupts:
    """Watches signals, the deadline and the save timer. `remote_signal` returns a signal that another program got."""

    def __init__(self, settings: Settings, world: World, remote_signal: Callable[[], int] = lambda: 0) -> None:
        self._world, self._remote_signal = world, remote_signal
        self._save_seconds = 0 if settings.save_strategy == "no" else settings.save_minutes * 60
        self._deadline = _deadline(settings)
        self._received = 0
        self._terminals = list(filter(os.isatty, _OUTPUT_DESCRIPTORS))
        self._last_save = self._last_poll = time.monotonic()
        self._slowest_step = 0.0
        self._save_duration = 0.0
        self._is_saving = False
        self.has_timed_a_save = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the stop signals instead of exiting on them. Python allows this only on the main thread."""
        signals = list(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else []
        if signals and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
            # `nohup` asks for the run to outlive its terminal.
            signals.remove(signal.SIGHUP)
        previous = {number: signal.signal(number, self._on_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def start(self, checkpoint_bytes: int) -> None:
        """Start the timers when training, or a reference pass, begins.

        Until a save has been timed, its duration is estimated from its size.
        """
        self._last_save = self._last_poll = time.monotonic()
        self._slowest_step = 0.0
        self._save_duration = checkpoint_bytes / _ASSUMED_SAVE_BYTES_PER_SECOND

    def began_saving(self, *, is_complete: bool) -> None:
        """Record that a save has begun, and goes on in the background until `saved` is called."""
        self._last_poll, self._is_saving = time.monotonic(), True
        if is_complete:
            self._last_save = self._last_poll

    def saved(self, seconds: float, *, is_complete: bool) -> None:
        """Record a save.

        One of the weights alone cannot be resumed, so it resets neither the timer nor the estimate.
        """
        self._last_poll, self._is_saving = time.monotonic(), False
        if is_complete:
            self._last_save, self._save_duration, self.has_timed_a_save = self._last_poll, seconds, True

    def has_signal(self) -> bool:
        """Return whether this rank has received a stop signal."""
        return bool(self._received)

    def is_pending(self) -> bool:
        """Return whether this rank has anything to report to `poll`. Call one of the two after each step."""
        return any(self._local_state(check_deadline=True))

    def poll(self, *, check_deadline: bool = True) -> InterruptRequest:
        """Collective. Combine the ranks' states: a signal or a timer on any rank applies to all."""
        received, late, due = self._world.max(self._local_state(check_deadline=check_deadline))
        if late and not received:
            received = DEADLINE_SIGNAL
        return InterruptRequest(int(received), bool(due))

    def _local_state(self, *, check_deadline: bool) -> tuple[int, bool, bool]:
        """Return the signal received, whether the deadline is near, and whether a timed save is due."""
        now = time.monotonic()
        self._slowest_step = max(self._slowest_step, now - self._last_poll)
        self._last_poll = now
        # A stop waits for the save in flight before it makes its own.
        saves = 2 if self._is_saving else 1
        is_late = check_deadline and now + 2 * (self._slowest_step + saves * self._save_duration) >= self._deadline
        is_due = 0 < self._save_seconds <= now - self._last_save
        return self._received or self._remote_signal(), is_late, is_due

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self._leave_closed_terminal()
        # Launchers follow a Ctrl-C with a SIGTERM, so a second signal must not cut the save short.
        if not self._received:
            self._received = number
            if self._world.is_main:
                with suppress(OSError):
                    os.write(2, f"\n{signal.Signals(number).name}: saving and stopping after this step.\n".encode())

    def _leave_closed_terminal(self) -> None:
        """Redirect output from a closed terminal to /dev/null.

        Otherwise a `print` in a callback or a library would fail, and end the run before it has saved.
        """
        for descriptor in self._terminals:
            if not os.isatty(descriptor):
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)


def _deadline(settings: Settings) -> float:
    seconds = [float("inf") if settings.time_limit_minutes is None else settings.time_limit_minutes * 60]
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdigit() and int(end) > 0:
        seconds.append(int(end) - time.time() - _SLURM_SLACK_SECONDS)
    return time.monotonic() + min(seconds)
