"""How a tracker's service is called: in line, or from a thread where a dead server would hold up all the ranks."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from engines.reporting.services import Ending, Opening, Point, Service

_OPENING_SECONDS = 60
# After a signal, the launcher soon kills the ranks, and rank 0 has yet to say how to resume.
_CLOSING_SECONDS: dict[Ending, float] = {"finished": 60, "stopped": 10, "failed": 10}

OnSent = Callable[[Point], None]
"""Told of the newest point that the service has taken."""


class InLineSender:
    def __init__(self, kind: type[Service], opening: Opening, on_sent: OnSent) -> None:
        self._service, self._on_sent = kind(opening), on_sent
        self.id = self._service.id

    def send(self, point: Point) -> None:
        self._service.send([point])
        self._on_sent(point)

    def close(self, ending: Ending) -> None:
        self._service.close(ending)


class BackgroundSender:
    """The points that pile up during one call go together in the next. The thread's error is raised at the next call.

    The thread is a daemon: an executor's would keep the process from exiting until the server answers.
    """

    def __init__(self, kind: type[Service], opening: Opening, on_sent: OnSent) -> None:
        self._on_sent = on_sent
        self._queue: queue.SimpleQueue[Point | Ending] = queue.SimpleQueue()
        self._opened: Future[str] = Future()
        self._closed: Future[None] = Future()
        self._is_abandoned = False
        self._abandoning = threading.Lock()
        threading.Thread(target=self._run, args=(kind, opening), name=kind.__name__, daemon=True).start()
        self._wait_for(_OPENING_SECONDS, self._opened, self._closed)
        self._raise_any_error()
        self.id = self._opened.result()

    def send(self, point: Point) -> None:
        self._raise_any_error()
        self._queue.put(point)

    def close(self, ending: Ending) -> None:
        self._queue.put(ending)
        self._wait_for(_CLOSING_SECONDS[ending], self._closed)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._closed.done():
            self._closed.result()

    def _wait_for(self, seconds: float, *outcomes: Future) -> None:
        if wait(outcomes, seconds, return_when="FIRST_COMPLETED").done:
            return
        # The run's folder may be another run's by the time that the server answers.
        with self._abandoning:
            self._is_abandoned = True
        self._queue.put("failed")
        raise TimeoutError(f"its server did not answer within {seconds:g} s")

    def _run(self, kind: type[Service], opening: Opening) -> None:
        try:
            service = kind(opening)
            self._opened.set_result(service.id)
            service.close(self._send_until_the_end(service))
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            self._closed.set_exception(error)
        else:
            self._closed.set_result(None)

    def _send_until_the_end(self, service: Service) -> Ending:
        while True:
            waiting = [self._queue.get()]
            while not self._queue.empty():
                waiting.append(self._queue.get())
            points = [entry for entry in waiting if isinstance(entry, Point)]
            if points and not self._is_abandoned:
                service.send(points)
                with self._abandoning:
                    if not self._is_abandoned:
                        self._on_sent(points[-1])
            for entry in waiting:
                if not isinstance(entry, Point):
                    return entry
