"""How the time and the memory that tokenising takes grow with the number of chat rows.

    python -m benchmarks.tokenising --rows 100000 1000000

Each size runs in a new process with an empty cache. Importing the libraries and loading the tokenizer are not timed.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from finetune.jobs.samples import sample_path

_COLUMNS = ("Rows", "Tokens", "First run", "Rows/s", "From the cache", "Peak memory", "Largest worker", "Cache size")


def write_rows(path: Path, count: int) -> None:
    """The sample chats over and over, each numbered so that no two are alike."""
    samples = [json.loads(line)["messages"] for line in sample_path("clm_train.jsonl").read_text().splitlines()]
    with path.open("w") as file:
        for number in range(count):
            question, answer = samples[number % len(samples)]
            numbered = question | {"content": f"Ticket {number}: {question['content']}"}
            file.write(json.dumps({"messages": [numbered, answer]}) + "\n")


def measure(data: Path, cache: Path, model: str, workers: int | None) -> list[str]:
    from finetune.inputs.clm.examples import ClmDataset, load_clm_examples
    from finetune.inputs.clm.options import ClmDataOptions
    from finetune.modeling.loading import load_tokenizer
    from finetune.modeling.options import ModelOptions

    tokenizer = load_tokenizer(ModelOptions(model_name_or_path=model))
    options = ClmDataOptions(train_file=(str(data),), preprocessing_num_workers=workers)
    at_start = _peak_megabytes(resource.RUSAGE_SELF)
    seconds = []
    for _ in ("build", "reuse"):
        start = time.perf_counter()
        train = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(cache), seed=0).train
        seconds.append(time.perf_counter() - start)
    peak = _peak_megabytes(resource.RUSAGE_SELF)
    assert isinstance(train, ClmDataset)
    return [
        f"{len(train):,}",
        f"{train.total_tokens:,}",
        f"{seconds[0]:.1f} s",
        f"{len(train) / seconds[0]:,.0f}",
        f"{seconds[1]:.2f} s",
        f"{peak:,.0f} MB ({peak - at_start:+,.0f})",
        f"{_peak_megabytes(resource.RUSAGE_CHILDREN):,.0f} MB",
        f"{sum(file.stat().st_size for file in train.table.folder.iterdir()) / 1e6:,.1f} MB",
    ]


def _peak_megabytes(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, help="Default: one for each core.")
    arguments = parser.parse_args()

    print(f"| {' | '.join(_COLUMNS)} |\n|{'---:|' * len(_COLUMNS)}")
    for count in arguments.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            data = Path(folder, "chats.jsonl")
            write_rows(data, count)
            cells = fresh.submit(measure, data, Path(folder), arguments.model, arguments.workers).result()
        print(f"| {' | '.join(cells)} |", flush=True)
    print("\nIn brackets: the growth of the peak over that of the imports and the tokenizer. A worker is forked, and")
    print("shares most of its memory with the main process.")


if __name__ == "__main__":
    main()
