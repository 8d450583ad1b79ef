"""Keeps one continuous curve in each experiment tracker across resumes, and never lets a tracker end the run."""

import functools
import importlib.util
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import xxhash

from engines.errors import TrainingStopped, UsageError
from engines.reporting.history import History
from engines.reporting.senders import BackgroundSender, InlineSender
from engines.reporting.services import SERVICES, EndStatus, MetricPoint, TrackedRun
from engines.settings import Settings, as_record
from engines.storage.run_folder import TRACKERS_FILE, RunFolder
from engines.system import atomic

logger = logging.getLogger(__name__)

_SECTIONS = ("train", "eval", "test")


def check_installed(settings: Settings) -> None:
    for name in settings.report_to:
        if name in SERVICES and importlib.util.find_spec(name) is None:
            raise UsageError(f"--report_to {name} needs its package: pip install {name}.")


def _chosen(settings: Settings) -> list[str]:
    if "all" not in settings.report_to:
        return [name for name in SERVICES if name in settings.report_to]
    installed = [name for name in SERVICES if importlib.util.find_spec(name)]
    logger.info("--report_to all means the installed trackers: %s.", ", ".join(installed) or "there are none")
    return installed


class Trackers:
    """A context manager, whose entry is collective. Only rank 0 sends.

    trackers.json has each tracker's id for the run, and the last point that it received. A tracker that is new or
    behind is sent the history. One that is ahead is sent nothing until the run catches up, since a resumed run
    reproduces the same steps.
    """

    def __init__(self, run: RunFolder, settings: Settings, identity: Mapping[str, Any]) -> None:
        self._run, self._settings = run, settings
        self._identity = xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())
        self._senders: dict[str, InlineSender | BackgroundSender] = {}
        self._last_sent: dict[str, list[int]] = {}
        self._states: dict[str, Any] = {}
        self._states_lock = threading.Lock()

    def __enter__(self) -> Self:
        names = _chosen(self._settings)
        with self._run.world.together():
            if names and self._run.world.is_main:
                self._start(names)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._close("finished")
        elif isinstance(error, TrainingStopped):
            self._close("stopped")
        else:
            self._close("failed")

    def send(self, section: str, record: Mapping[str, Any], *, is_last: bool = False) -> None:
        step, key = record["step"], _sort_key(section, record)
        if section == "train" and step % self._settings.logging_steps and not is_last:
            return
        numbers = {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}
        metrics = {f"{section}/{name.removeprefix(f'{section}_')}": float(value) for name, value in numbers.items()}
        for name in [name for name in self._senders if self._last_sent[name] < key]:
            with self._handling_errors(name):
                self._senders[name].send(MetricPoint(metrics, step, key, time.time()))
                self._last_sent[name] = key

    def _start(self, names: list[str]) -> None:
        history = History.of(self._run)
        past = [*(("train", line) for line in history.steps), *(("eval", line) for line in history.evaluations)]
        past.sort(key=lambda point: _sort_key(*point))
        self._states = self._run.read_json(TRACKERS_FILE) or {}
        for name in names:
            with self._handling_errors(name, is_fatal=not past):
                self._open(name, _sort_key(*past[-1]) if past else [0, 0])
        for section, record in past:
            self.send(section, record)

    def _open(self, name: str, key: list[int]) -> None:
        kind, new = SERVICES[name], {"id": None, "sent": [0, 0]}
        state = self._states.get(name, new)
        if kind.can_rewind:
            state["sent"] = min(state["sent"], key)
        elif state["sent"][0] > key[0] and state["identity"] != self._identity:
            logger.info("%s has later steps of the run as it was before a change, so it gets a new run.", name)
            state = new
        folder, settings = self._run.path, self._settings
        title = settings.run_name or folder.resolve().name
        flags = (settings.job.flags if settings.job else {}) | as_record(settings)
        tracked_run = TrackedRun(folder, title, flags, state["id"], state["sent"][0])
        # Imported here, so that a slow import does not count as a slow server.
        importlib.import_module(name)
        sender_class = BackgroundSender if kind.waits_for_server else InlineSender
        self._senders[name] = sender = sender_class(kind, tracked_run, functools.partial(self._record_sent, name))
        self._last_sent[name] = state["sent"]
        self._record(name, state | {"id": sender.id, "identity": self._identity})

    def _record_sent(self, name: str, point: MetricPoint) -> None:
        self._record(name, self._states[name] | {"sent": point.key})

    def _record(self, name: str, state: dict[str, Any]) -> None:
        with self._states_lock:
            self._states[name] = state
            atomic.write_json(self._run.path / TRACKERS_FILE, self._states)

    def _close(self, status: EndStatus) -> None:
        for name, sender in list(self._senders.items()):
            with self._handling_errors(name, has_finished=status == "finished"):
                sender.close(status)
        self._senders.clear()

    @contextmanager
    def _handling_errors(self, name: str, *, is_fatal: bool = False, has_finished: bool = False) -> Iterator[None]:
        """Drop a tracker that fails, with a warning, or raise if `is_fatal`.

        It is fatal at a run's first start, when the likely cause is a wrong address or key and nothing is lost yet.
        """
        try:
            yield
        except Exception as error:
            self._senders.pop(name, None)
            cause = f"--report_to {name} failed ({type(error).__name__}: {' '.join(str(error).split()):.300})."
            if is_fatal:
                self._close("failed")
                raise UsageError(f"{cause} Correct its settings, or leave it out.") from error
            if has_finished:
                step = self._states[name]["sent"][0]
                logger.warning("%s It has the run up to step %d; the output folder has all of it.", cause, step)
            else:
                logger.warning("%s The run continues without it; a resume sends what it misses.", cause)


def _sort_key(section: str, record: Mapping[str, Any]) -> list[int]:
    """Return the key by which points are ordered."""
    return [record["step"], _SECTIONS.index(section)]
