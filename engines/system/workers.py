"""A forked process that prepares data, and that ends with its parent."""

import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from engines.errors import TrainingFailed


class Worker:
    """Answers each request with `work(request)`. Only requests and answers are pickled.

    It has a pipe of its own: a pool's workers share one, so the pool hangs if one is killed while writing. Signals
    reach the whole process group, so it ignores those that the parent handles. `advice` ends the error for its death.
    """

    def __init__(
        self, work: Callable[[Any], Any], ignored_signals: Collection[int] = (signal.SIGINT,), advice: str = ""
    ) -> None:
        self._advice = advice
        self._pipe, child_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_serve, args=(work, child_end, ignored_signals), daemon=True)
        with child_end:
            self._process.start()

    def send(self, request: Any) -> None:
        with self._reporting_exit():
            self._pipe.send(request)

    def answers_within(self, seconds: float) -> bool:
        """Whether `receive` has an answer, or the worker's death, to report."""
        return self._pipe.poll(seconds)

    def receive(self) -> Any:
        with self._reporting_exit():
            result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    @contextmanager
    def _reporting_exit(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            self._process.join()
            status = self._process.exitcode or 0
            outcome = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            message = f"a process that prepares the data {outcome}, most likely for lack of memory. {self._advice}"
            raise TrainingFailed(message.rstrip()) from error


def _serve(work: Callable[[Any], Any], pipe: Connection, ignored_signals: Collection[int]) -> None:
    # A collection would visit, and so copy, every object that is shared with the parent.
    gc.freeze()
    # The tokenizer's own threads do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reply: tuple[Any, Exception | None]
    while True:
        request = pipe.recv()
        try:
            reply = work(request), None
        except Exception as error:  # noqa: BLE001 - raised again in the parent
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            reply = None, error
        pipe.send(reply)


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever, and hold on to the locks that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
