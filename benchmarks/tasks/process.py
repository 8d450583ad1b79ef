"""Runs one trainer in a process of its own."""

import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.tasks.cases import Case, Run


def measure(trainer: str, case: Case, data: Path, **keywords: Any) -> Run:
    """In a new process, which is forked from one that has only imported the libraries."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        run = pool.submit(_train, trainer, case, data, keywords).result()
    print(case.dataset, trainer, keywords, run, file=sys.stderr)
    return run


def _train(trainer: str, case: Case, data: Path, keywords: dict[str, Any]) -> Run:
    # Standard output is for the table.
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        return importlib.import_module(f"benchmarks.tasks.{trainer}").train(case, data, Path(folder), **keywords)
