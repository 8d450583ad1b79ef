"""Runs one side in a new process, on the CPU."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from benchmarks.harness import on_fresh_ranks
from benchmarks.preference.work import Work

T = TypeVar("T")


def in_a_new_process(function: Callable[[Work, Path], T], work: Work) -> T:
    """Calls `function` with the work and an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        (result,) = on_fresh_ranks(1, _on_one_device, function, work, Path(folder))
    return result


def _on_one_device(function: Callable[[Work, Path], T], work: Work, folder: Path) -> T:
    # ds-finetune turns huge pages on by itself. TRL's user could too, so TRL gets them.
    os.environ.update({"THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": ""})
    # No side finds its rows tokenised by an earlier run.
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
        os.environ.pop(name, None)
    return function(work, folder)
