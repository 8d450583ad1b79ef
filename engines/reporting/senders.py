"""Calls a tracker's service: inline, or from a thread if an unresponsive server could block all the ranks."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from engines.reporting.services import EndStatus, MetricPoint, Service, TrackedRun

_OPEN_TIMEOUT = 60
# After a signal, the launcher soon kills the ranks, and rank 0 has yet to say how to resume.
_CLOSE_TIMEOUTS: dict[EndStatus, float] = {"finished": 60, "stopped": 10, "failed": 10}

OnSent = Callable[[MetricPoint], None]
"""Called with the newest point that the service has accepted."""


class InlineSender:
    def __init__(self, service_class: type[Service], run: TrackedRun, on_sent: OnSent) -> None:
        self._service, self._on_sent = service_class(run), on_sent
        self.id = self._service.id

    def send(self, point: MetricPoint) -> None:
        self._service.send([point])
        self._on_sent(point)

    def close(self, status: EndStatus) -> None:
        self._service.close(status)


class BackgroundSender:
    """Sends from a thread, batching the points that queue up. An error in the thread is raised by the next call.

    The thread is a daemon: an executor's would keep the process from exiting until the server answers.
    """

    def __init__(self, service_class: type[Service], run: TrackedRun, on_sent: OnSent) -> None:
        self._on_sent = on_sent
        self._queue: queue.SimpleQueue[MetricPoint | EndStatus] = queue.SimpleQueue()
        self._opened: Future[str] = Future()
        self._closed: Future[None] = Future()
        self._is_abandoned = False
        self._abandoning = threading.Lock()
        threading.Thread(target=self._run, args=(service_class, run), name=service_class.__name__, daemon=True).start()
        self._wait_for(_OPEN_TIMEOUT, self._opened, self._closed)
        self._raise_any_error()
        self.id = self._opened.result()

    def send(self, point: MetricPoint) -> None:
        self._raise_any_error()
        self._queue.put(point)

    def close(self, status: EndStatus) -> None:
        self._queue.put(status)
        self._wait_for(_CLOSE_TIMEOUTS[status], self._closed)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._closed.done():
            self._closed.result()

    def _wait_for(self, seconds: float, *outcomes: Future) -> None:
        if wait(outcomes, seconds, return_when="FIRST_COMPLETED").done:
            return
        # By the time the server answers, the output folder may belong to another run.
        with self._abandoning:
            self._is_abandoned = True
        self._queue.put("failed")
        raise TimeoutError(f"its server did not answer within {seconds:g} s")

    def _run(self, service_class: type[Service], run: TrackedRun) -> None:
        try:
            service = service_class(run)
            self._opened.set_result(service.id)
            service.close(self._send_until_the_end(service))
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            self._closed.set_exception(error)
        else:
            self._closed.set_result(None)

    def _send_until_the_end(self, service: Service) -> EndStatus:
        while True:
            waiting = [self._queue.get()]
            while not self._queue.empty():
                waiting.append(self._queue.get())
            points = [entry for entry in waiting if isinstance(entry, MetricPoint)]
            if points and not self._is_abandoned:
                service.send(points)
                with self._abandoning:
                    if not self._is_abandoned:
                        self._on_sent(points[-1])
            for entry in waiting:
                if not isinstance(entry, MetricPoint):
                    return entry
