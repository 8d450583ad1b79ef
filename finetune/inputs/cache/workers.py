"""Running a function over batches of rows on several cores, in order and in bounded memory."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

# Data this small is done before a pool would have started.
_BATCHES_WITHOUT_POOL = 2
# One process reads the rows, and cannot feed more workers than this.
_MOST_WORKERS_BY_DEFAULT = 16

_work: Callable[[Any], Any]


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def map_in_order(
    work: Callable[[Item], Result], batches: Iterable[Item], workers: int | None
) -> Generator[Result, None, None]:
    """`map(work, batches)` on `workers` processes, by default one a core. Close the generator to stop early.

    The workers are forked, so `work` may be any callable; only batches and results are pickled.
    """
    workers = workers or min(_usable_cores(), _MOST_WORKERS_BY_DEFAULT)
    remaining = iter(batches)
    yield from map(work, itertools.islice(remaining, _BATCHES_WITHOUT_POOL if workers > 1 else None))
    pending: deque[Future[Result]] = deque()
    # Its processes start with the first batch that is submitted.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    try:
        for batch in remaining:
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def progress_bar(description: str) -> "tqdm[Any]":
    """A count of rows, drawn by the first rank alone, and only on a terminal."""
    shown = os.environ.get("RANK", "0") == "0" and sys.stderr.isatty()
    return tqdm(desc=description, unit=" rows", unit_scale=True, leave=False, disable=not shown)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    # A collection would visit, and so copy, every object that is shared with the parent.
    gc.freeze()
    # The tokenizer's own threads do not survive a fork, and the cores are already shared out.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C reaches the whole process group; the parent answers it by shutting the pool down.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever, and hold on to the cache's lock, which it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(batch: Any) -> Any:
    return _work(batch)
