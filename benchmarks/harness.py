"""What the benchmarks share: fresh ranks to measure in, and a table to print."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from tests.support.hosts import free_port

T = TypeVar("T")


def on_fresh_ranks(count: int, measure: Callable[..., T], *arguments: Any) -> list[T]:
    """Each rank's result. The processes are new, so nothing is warm and their peak memory is their own."""
    port = free_port()
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ranks = [pool.submit(_as_rank, rank, count, port, measure, arguments) for rank in range(count)]
        return [rank.result() for rank in ranks]


def rank_environment(rank: int, count: int, port: int) -> dict[str, str]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()}


def _as_rank(rank: int, count: int, port: int, measure: Callable[..., T], arguments: Sequence[Any]) -> T:
    os.environ.update(rank_environment(rank, count, port))
    # Standard output is for the table.
    os.dup2(2, 1)
    return measure(*arguments)


def with_spread(values: Sequence[float], form: str) -> str:
    """The median, and the range if there are several."""
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, a row at a time."""
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)
