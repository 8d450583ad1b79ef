"""Whether a warm start, a resume, a step's data time and a rank's memory grow with the number of rows.

    python -m benchmarks.data_scale

Each size is a synthetic table of short random rows, which takes 40 bytes a row in a temporary folder. `finetune clm`
trains a tiny model on it, with 5% held out for validation and with a test file. Every run is a fork of one process
that has already imported the libraries. A start lasts from the job's `main` until its first step has been read.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.harness import print_table, with_spread
from engines.data.loader import Loader
from engines.data.sampler import Position
from engines.system.memory import peak_memory_bytes
from finetune import clm
from finetune.inputs.cache.table import Chunk, TableWriter
from finetune.inputs.clm.building import ClmTableBuilder
from finetune.jobs.clm.inspect import prepare
from tests.support import tiny

T = TypeVar("T")

_COLUMNS = (
    *("Rows", "Warm start", "Resume", "A step's data", "Peak memory"),
    *("Disk reads a step, uncached", "Preparing, once", "Its peak memory"),
)
_CHUNK_ROWS = 100_000
_TIMED_STEPS = 500
_UNCACHED_STEPS = 10
_TEST_ROWS = 64


class Run(NamedTuple):
    start_seconds: float
    step_seconds: float
    peak_bytes: int
    uncached_step_bytes: float | None


def job_flags(folder: Path, model: Path) -> list[str]:
    """The files only name the tables: `prepared` makes up their rows."""
    for name in ("train", "test"):
        (folder / f"{name}.jsonl").write_text(f'{{"text": "{name}"}}\n')
    flags = {"model_name_or_path": model, "cache_dir": folder, "sample_answers": 0, "bf16": False}
    flags |= {"train_file": folder / "train.jsonl", "test_file": folder / "test.jsonl"}
    flags |= {"validation_split_percentage": 5, "max_eval_samples": _TEST_ROWS}
    flags |= {"global_batch_size": 32, "max_steps": 2, "save_steps": 1}
    return [f"--{name}={value}" for name, value in flags.items()]


def append_random_rows(writer: TableWriter, columns: dict[str, str], rows: int) -> None:
    """Rows of 2 to 6 tokens. The same ones repeat, but with new digests, so the hold-out takes them for distinct."""
    generator = np.random.default_rng(rows)
    lengths = generator.integers(2, 7, min(rows, _CHUNK_ROWS))
    ids = generator.integers(256, size=lengths.sum()).astype(columns["ids"])
    spans = np.column_stack([np.ones_like(lengths), lengths]).astype(columns["trained"])
    while count := min(rows - writer.rows, _CHUNK_ROWS):
        values = {"ids": ids[: lengths[:count].sum()], "trained": spans[:count].flatten()}
        digests = generator.integers(2**64, size=count, dtype=np.uint64)
        writer.append(Chunk(values, {"ids": lengths[:count], "trained": np.full(count, 2)}, digests))


def prepared(flags: Sequence[str], rows: int) -> tuple[float, int]:
    """The seconds and the peak memory of `finetune prepare`, less the time that the tables take to write."""
    build, writing = ClmTableBuilder.build, []

    def build_more(builder: ClmTableBuilder, writer: TableWriter, columns: dict[str, str], limit: int | None) -> Any:
        notes, start = build(builder, writer, columns, limit), time.perf_counter()
        append_random_rows(writer, columns, limit or rows)
        os.sync()
        writing.append(time.perf_counter() - start)
        return notes

    start = time.perf_counter()
    with mock.patch.object(ClmTableBuilder, "build", build_more):
        prepare(flags)
    return time.perf_counter() - start - sum(writing), peak_memory_bytes(torch.device("cpu"))


def trained(flags: Sequence[str], evicted: Path | None = None) -> Run:
    """Run the job, and then go on reading steps with its loader: at last, with `evicted` out of the page cache."""
    step_at, reads = Loader.step_at, []

    def watched(loader: Loader, position: Position) -> Any:
        step = step_at(loader, position)
        reads.append((time.perf_counter(), loader))
        return step

    start = time.perf_counter()
    with mock.patch.object(Loader, "step_at", watched):
        clm.main(flags)
    first_read, loader = reads[0]
    seconds = statistics.median(step_seconds(loader, number) for number in range(_TIMED_STEPS))
    uncached = None if evicted is None else uncached_step_bytes(loader, evicted)
    return Run(first_read - start, seconds, peak_memory_bytes(torch.device("cpu")), uncached)


def step_seconds(loader: Loader, number: int) -> float:
    start = time.perf_counter()
    loader.step_at(loader.sampler.advanced(Position(), number))
    return time.perf_counter() - start


def uncached_step_bytes(loader: Loader, cache: Path) -> float:
    for path in filter(Path.is_file, cache.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    for number in range(_UNCACHED_STEPS):
        step_seconds(loader, number)
    return (psutil.Process().io_counters().read_bytes - before) / _UNCACHED_STEPS


def quietly(function: Callable[..., T], *arguments: Any) -> T:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        return function(*arguments)


def in_a_fork(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(quietly, function, *arguments).result()


def measure(rows: int, model: Path, rounds: int, call: Callable[..., Any] = in_a_fork) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder, starts, resumes = Path(name), [], []
        flags = job_flags(folder, model)
        preparing_seconds, preparing_bytes = call(prepared, flags, rows)
        for number in range(rounds):
            run, evicted = folder / f"run-{number}", folder / "ds-finetune" if number == rounds - 1 else None
            starts.append(call(trained, [*flags, f"--output_dir={run}"]))
            resuming = [f"--output_dir={run}-resumed", f"--resume_from_checkpoint={run / 'checkpoint-1'}"]
            resumes.append(call(trained, [*flags, *resuming], evicted))
    runs = starts + resumes
    return [
        f"{rows:,}",
        *(f"{with_spread([run.start_seconds for run in each], '.2f')} s" for each in (starts, resumes)),
        f"{with_spread([1000 * run.step_seconds for run in runs], '.2f')} ms",
        f"{max(run.peak_bytes for run in runs) / 1e6:,.0f} MB",
        f"{resumes[-1].uncached_step_bytes / 1e3:,.0f} kB",
        f"{preparing_seconds:.1f} s",
        f"{preparing_bytes / 1e6:,.0f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**4, 10**6, 10**7, 10**8])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    # A pool of threads would not survive the forks.
    torch.set_num_threads(1)
    os.environ.update(TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_causal_lm(Path(folder))
        # A first round in this process does the imports that the job puts off.
        measure(1000, model, rounds=1, call=quietly)
        print_table(_COLUMNS, (measure(rows, model, arguments.rounds) for rows in arguments.rows))


if __name__ == "__main__":
    main()
