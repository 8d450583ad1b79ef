"""Runs functions in forked processes, which need not import the libraries again, and may fail in any way."""

import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from benchmarks.harness import rank_environment
from tests.support.hosts import free_port

T = TypeVar("T")

_CONTEXT = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: float


def run_within(limits: Limits, function: Callable[[], None]) -> None:
    """Run `function` in a process. If it exceeds a limit, kill it and its children."""
    process = _CONTEXT.Process(target=function)
    process.start()
    watched, deadline = psutil.Process(process.pid), time.monotonic() + limits.seconds
    try:
        while process.is_alive() and time.monotonic() < deadline and _memory_of(watched) < limits.memory_bytes:
            process.join(0.25)
    finally:
        if process.is_alive():
            _kill_with_children(watched)
        process.join()


def on_two_ranks(function: Callable[[], T]) -> list[T]:
    """Return each rank's result. Raise EOFError if a rank died."""
    port, ranks = free_port(), []
    for rank in range(2):
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_as_rank, args=(rank_environment(rank, 2, port), function, sender))
        process.start()
        sender.close()
        ranks.append((process, receiver))
    try:
        return [receiver.recv() for _, receiver in ranks]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def _as_rank(environment: dict[str, str], function: Callable[[], Any], sender: Any) -> None:
    os.environ.update(environment)
    sender.send(function())


def _kill_with_children(process: psutil.Process) -> None:
    for member in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            member.kill()


def _memory_of(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
