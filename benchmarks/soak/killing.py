"""One launch of a job, in which a rank kills itself with SIGKILL at a chosen moment."""

import _thread
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from tests.support.ranks import Ranks

PHASES = {
    "find_resume_point": "choosing a checkpoint",
    "ResumePoint.load": "loading",
    "ResumePoint.rewind": "rewinding the history",
    "Loop._train_step": "a step",
    "Evaluator.run": "an evaluation",
    "Saver.checkpoint": "saving a checkpoint",
    "BackgroundSaver.start": "saving a checkpoint",
    "Saver.write": "saving a checkpoint",
    "Saver._prune": "removing old checkpoints",
    "Saver.final_model": "saving the final model",
    "leave_report": "writing the report",
}
"""The phase that each function stands for, by its qualified name."""

_ELSEWHERE = "elsewhere"
_BESIDE_A_SAVE = ("a step", "an evaluation")
_FILE_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.link")
_SAMPLE_SECONDS = 0.002
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Kill:
    """`rank` dies in `phase`: just before its `count`th file change if `at_a_write`, or at its `count`th sample."""

    phase: str
    count: int
    at_a_write: bool
    rank: int
    kills_all_ranks: bool


@dataclass(frozen=True)
class LaunchResult:
    """`killed_in` is None if the moment never came. A rank that was killed has the status None."""

    killed_in: str | None
    statuses: list[Any]
    output: str


def run(command: list[str], size: int, kill: Kill | None, marker: Path) -> LaunchResult:
    """`marker` is a file that is named like the run's folder, with a suffix."""
    marker.unlink(missing_ok=True)
    with Ranks(size, _rank, command, kill, marker) as ranks:
        if kill is not None:
            ranks.processes[kill.rank].join(_TIMEOUT_SECONDS)
            if kill.kills_all_ranks and marker.exists():
                ranks.kill()
        try:
            statuses = ranks.outcomes(_TIMEOUT_SECONDS)
        except AssertionError:
            statuses = ["hung"] * size
        output = "".join(map(ranks.output, range(size)))
    return LaunchResult(marker.read_text() if marker.exists() else None, statuses, output)


def _rank(command: list[str], kill: Kill | None, marker: Path) -> int:
    from finetune import cli

    if kill is not None and kill.rank == int(os.environ["RANK"]):
        countdown = _Countdown(kill, marker)
        if kill.at_a_write:
            sys.addaudithook(countdown.on_audit_event)
        else:
            signal.signal(signal.SIGPROF, countdown.on_signal)
            threading.Thread(target=countdown.keep_sampling, daemon=True).start()
    return cli.main(command)


class _Countdown:
    def __init__(self, kill: Kill, marker: Path) -> None:
        self._phase, self._left, self._marker = kill.phase, kill.count, marker
        self._current = _ELSEWHERE

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _FILE_CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._current = _phase_of(sys._getframe())
            self._tick()

    def on_signal(self, _number: int, frame: FrameType | None) -> None:
        if frame is not None:
            self._current = _phase_of(frame)

    def keep_sampling(self) -> None:
        while True:
            # The main thread reads its own stack: to walk it from here can crash Python 3.11.
            _thread.interrupt_main(signal.SIGPROF)
            time.sleep(_SAMPLE_SECONDS)
            self._tick()

    def _tick(self) -> None:
        """Once the phase is reached, every tick counts, so a kill may land just after a short phase."""
        if self._current == self._phase:
            self._phase = ""
        if not self._phase:
            self._left -= 1
        if self._left == 0:
            is_in_flight = any(self._marker.with_suffix("").glob(".incomplete-checkpoint-*"))
            note = ", during a background save" if is_in_flight and self._current in _BESIDE_A_SAVE else ""
            self._marker.write_text(self._current + note)
            os.kill(os.getpid(), signal.SIGKILL)


def _phase_of(frame: FrameType) -> str:
    names = (outer.f_code.co_qualname for outer, _ in traceback.walk_stack(frame))
    return next((PHASES[name] for name in names if name in PHASES), _ELSEWHERE)
