"""Speed and memory on a CPU, against transformers' Trainer and TRL, on the same rows, precision and global batch.

    python -m benchmarks.throughput --data DIR [--precision fp32] [--benchmarks clm lora] [--tune]

DIR holds dolly/bench_64.jsonl, glue/MRPC and wikitext-2-raw. The baselines need the `benchmarks` extra.
docs/performance.md describes the benchmarks. For a GPU, see benchmarks/gpu.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import long_documents
from benchmarks.harness import with_spread
from benchmarks.throughput import report, suite
from benchmarks.throughput.measuring import Benchmark, Measurement
from benchmarks.throughput.suite import Variant


def variants_of(name: str, options: argparse.Namespace) -> list[Variant]:
    """With `--tune`, the baselines are tried on a short run, and only the fastest stays, at its best size."""
    bf16 = options.precision == "bf16"
    variants = suite.variants(name, options.data, options.steps, bf16=bf16)
    if options.baseline:
        variants = [variants[0], *(variant for variant in variants[1:] if options.baseline in variant.name)]
    if not options.tune or not any(variant.sizes for variant in variants):
        return variants
    short = Benchmark(suite.variants(name, options.data, steps=1, bf16=bf16))
    runs = sorted((short.tuned(variant) for variant in short.variants if variant.sizes), key=lambda run: run.cost)
    report.table(f"{name}, the baselines at their best sizes", [runs])
    return [variants[0], *(replace(variant, size=runs[0].size) for variant in variants if variant.name == runs[0].name)]


def rounds_of(name: str, options: argparse.Namespace) -> list[list[Measurement]]:
    saved = options.folder / f"{name}-{options.precision}-{options.steps}.json" if options.folder else None
    earlier = json.loads(saved.read_text()) if saved and saved.exists() else []
    rounds = [[Measurement(**run) for run in runs] for runs in earlier]
    if len(rounds) >= options.rounds:
        return rounds
    if rounds:
        variants = suite.variants(name, options.data, options.steps, bf16=options.precision == "bf16")
        sizes = {run.name: run.size for run in rounds[0]}
        benchmark = Benchmark(
            [replace(variant, size=sizes[variant.name]) for variant in variants if variant.name in sizes]
        )
    else:
        benchmark = Benchmark(variants_of(name, options))
    while len(rounds) < options.rounds:
        rounds.append([benchmark.measure(variant) for variant in benchmark.variants])
        if saved:
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps([[asdict(run) for run in runs] for runs in rounds]))
    return rounds


def seconds_for_help() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "finetune.cli", "clm", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--benchmarks", nargs="+", choices=suite.NAMES, default=suite.NAMES)
    parser.add_argument(
        "--steps", type=int, default=4, help="Steps of 16 rows of Dolly; the other benchmarks scale with it."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--tune", action="store_true", help="Find each baseline's best micro-batch, and keep the best baseline."
    )
    parser.add_argument(
        "--baseline", help="Run only the baselines that have this in their names, such as padding-free."
    )
    parser.add_argument(
        "--folder", type=Path, help="Saves rounds, to continue after a stop. Empty it after any change."
    )
    options = parser.parse_args()
    for name in options.benchmarks:
        rounds = rounds_of(name, options)
        if name == "launch":
            report.launch_table(rounds)
            print(f"\n`finetune clm --help`: {with_spread([seconds_for_help() for _ in range(5)], '.2f')} s.")
        else:
            report.table(name, rounds)
        if name == "long":
            print()
            long_documents.table()


if __name__ == "__main__":
    main()
