"""Running a function over batches of rows on several cores, in order and in bounded memory."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tqdm import tqdm

from engines.errors import TrainingFailed
from engines.system.terminal import printable

Item = TypeVar("Item")
Result = TypeVar("Result")

# Data this small is done before a pool would have started.
_BATCHES_WITHOUT_POOL = 2
# One process reads the rows, and cannot feed more workers than this.
_MAX_DEFAULT_WORKERS = 16
# Each takes three of the 1,024 files that a process may usually have open.
_MAX_WORKERS = 256


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def batched_by_size(
    items: Iterable[Item], max_items: int, size_of: Callable[[Item], int], max_size: int
) -> Iterator[list[Item]]:
    """A batch also ends once its items' sizes add up to `max_size`, so long rows need no more memory than others."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == max_items or size >= max_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def map_in_order(
    work: Callable[[Item], Result], batches: Iterable[Item], workers: int | None
) -> Generator[Result, None, None]:
    """`map(work, batches)` on `workers` processes, by default one per core. Close the generator to stop early.

    The workers are forked, so `work` may be any callable; only batches and results are pickled.
    """
    workers = min(workers, _MAX_WORKERS) if workers else min(_usable_cores(), _MAX_DEFAULT_WORKERS)
    remaining = iter(batches)
    yield from map(work, itertools.islice(remaining, _BATCHES_WITHOUT_POOL if workers > 1 else None))
    # Each worker has one batch, and the oldest batch comes first.
    busy: deque[_Worker] = deque()
    with ExitStack() as stack:
        for batch in remaining:
            if len(busy) < workers:
                busy.append(stack.enter_context(closing(_Worker(work))))
                busy[-1].send(batch)
                continue
            result = busy[0].receive()
            busy[0].send(batch)
            busy.rotate(-1)
            yield result
        for worker in busy:
            yield worker.receive()


def progress_bar(description: str) -> "tqdm[Any]":
    """A count of rows, drawn by the first rank alone, and only on a terminal."""
    shown = os.environ.get("RANK", "0") == "0" and sys.stderr.isatty()
    return tqdm(desc=printable(description), unit=" rows", unit_scale=True, leave=False, disable=not shown)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    """A process with its own pipe. A pool's workers share one, so the pool hangs if one is killed while writing."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._pipe, child_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(work, child_end), daemon=True)
        with child_end:
            self._process.start()

    def send(self, batch: Any) -> None:
        with self._reporting_exit():
            self._pipe.send(batch)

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
            raise TrainingFailed(
                f"a process that prepares the data {outcome}, most likely for lack of memory. None of its work was "
                "kept. Run the command again with a lower --preprocessing_num_workers, or with more memory."
            ) from error


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    # A collection would visit, and so copy, every object that is shared with the parent.
    gc.freeze()
    # The tokenizer's own threads do not survive a fork, and there is already a worker for each core.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C reaches the whole process group; the parent handles it by ending the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reply: tuple[Any, Exception | None]
    while True:
        batch = pipe.recv()
        try:
            reply = work(batch), None
        except Exception as error:  # noqa: BLE001 - raised again in the parent
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            reply = None, error
        pipe.send(reply)


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever, and hold on to the cache's lock, which it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
