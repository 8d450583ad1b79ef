"""Runs cases, each in a forked process with a time-out, until they are done or the call's time is up."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.gpu.results import Results

DONE = ("passed", "skipped")

Note = Callable[..., None]
"""Takes keywords, and puts them in the case's record at once."""

_POLL_SECONDS = 0.02


class CaseFailed(Exception):
    """A failure whose message is enough, so no traceback is printed."""


class CaseSkipped(Exception):
    pass


@dataclass(frozen=True)
class KitCase:
    """A case starts only if the call has `expected_seconds` left. One that measures anything runs alone."""

    name: str
    run: Callable[[Note], None]
    expected_seconds: float
    timeout: float = 180
    shares_the_gpu: bool = False


@dataclass
class Runner:
    results: Results
    log: Path
    deadline: float
    workers: int = 1
    card: str | None = None

    def __post_init__(self) -> None:
        self._running: list[tuple[KitCase, BaseProcess, float]] = []

    def run(self, cases: Sequence[KitCase]) -> None:
        for case in cases:
            while self._running and not self._has_room_for(case):
                self._poll()
            if time.time() + case.expected_seconds < self.deadline:
                self._start(case)
        while self._running:
            self._poll()

    def stop(self, *_: object) -> None:
        """A signal handler, which ends the call as the deadline would."""
        self.deadline = 0

    def _has_room_for(self, case: KitCase) -> bool:
        together = [case, *(other for other, _, _ in self._running)]
        return len(together) <= self.workers and all(each.shares_the_gpu for each in together)

    def _start(self, case: KitCase) -> None:
        self.results.append(case.name, status="started", card=self.card)
        process = multiprocessing.get_context("fork").Process(target=self._in_child, args=(case,))
        process.start()
        self._running.append((case, process, time.time()))

    def _poll(self) -> None:
        time.sleep(_POLL_SECONDS)
        for case, process, started in list(self._running):
            status_if_silent = self._ending(case, process, started)
            if status_if_silent is None:
                continue
            _kill_with_descendants(process)
            self._running.remove((case, process, started))
            record = self.results.latest()[case.name]
            ending = status_if_silent if record["status"] == "started" else {}
            seconds = round(time.time() - started, 1)
            self.results.append(case.name, **ending, seconds=seconds)
            print(f"{(record | ending)['status']:10} {seconds:6.1f} s  {case.name}", flush=True)

    def _ending(self, case: KitCase, process: BaseProcess, started: float) -> dict[str, str] | None:
        code = process.exitcode
        if code is not None:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return {"status": "failed", "reason": f"its process {how}"}
        if time.time() > started + case.timeout:
            return {"status": "failed", "reason": f"it timed out after {case.timeout:.0f} s; the log has its stack"}
        if time.time() > self.deadline:
            return {"status": "stopped"}
        return None

    def _in_child(self, case: KitCase) -> None:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
        print(f"\n===== {case.name}")
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM)
        signal.setitimer(signal.ITIMER_REAL, 0.95 * case.timeout)
        note = partial(self.results.append, case.name)
        try:
            case.run(note)
        except CaseSkipped as reason:
            note(status="skipped", reason=str(reason))
        except CaseFailed as reason:
            note(status="failed", reason=str(reason))
        except BaseException as error:  # noqa: BLE001 - it is this case's result
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            note(
                status="failed", reason=f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
            )
        else:
            note(status="passed")
        sys.stdout.flush()
        # An orderly exit would wait for the libraries' threads and worker pools.
        os._exit(0)


def _kill_with_descendants(process: BaseProcess) -> None:
    """The case leads a process group of its own, with its ranks and compilers in it."""
    assert process.pid is not None
    process.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a GPU's driver does not die at once, and must not hold up the table.
    process.join(10)
