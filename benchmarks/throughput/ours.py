"""ds-finetune, run by its own command line."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.pairs import as_words
from benchmarks.throughput.work import Run, Work


def job(work: Work, folder: Path, flags: Mapping[str, Any] | None = None, *, reduces_once: bool = True) -> Run:
    from finetune import cli

    # Nothing is gained by turning this one off, so it has no flag.
    with nullcontext() if reduces_once else mock.patch("engines.backends.zero.backend.flat_gradient_fits", _never):
        assert cli.main(as_words(work.job, {**work.flags(), **(flags or {}), "output_dir": folder})) == 0
    results, metrics = json.loads((folder / "all_results.json").read_text()), folder / "metrics.jsonl"
    losses = [line["loss"] for line in map(json.loads, metrics.read_text().splitlines()) if "loss" in line]
    assert results["train_tokens"] == work.tokens
    return Run(results["train_runtime"], metrics.stat().st_mtime, results["peak_memory_bytes"], losses)


def _never(*_: Any) -> bool:
    return False
