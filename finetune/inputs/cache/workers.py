"""Running a function over batches of rows on several cores, in order and in bounded memory."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from tqdm import tqdm

from engines.system.terminal import printable
from engines.system.workers import Worker

Item = TypeVar("Item")
Result = TypeVar("Result")

# Data this small is done before a pool would have started.
_BATCHES_WITHOUT_POOL = 2
# One process reads the rows, and cannot feed more workers than this.
_MAX_DEFAULT_WORKERS = 16
# Each takes three of the 1,024 files that a process may usually have open.
_MAX_WORKERS = 256
_ADVICE = (
    "None of its work was kept. Run the command again with a lower --preprocessing_num_workers, or with more memory."
)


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
    busy: deque[Worker] = deque()
    with ExitStack() as stack:
        for batch in remaining:
            if len(busy) < workers:
                busy.append(stack.enter_context(closing(Worker(work, advice=_ADVICE))))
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
