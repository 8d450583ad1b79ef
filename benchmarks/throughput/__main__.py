"""Speed and memory on a CPU, beside transformers' Trainer and TRL, on the same rows, precision and global batch.

    python -m benchmarks.throughput --data DIR [--precision fp32] [--contests clm lora] [--tune]

DIR holds dolly/bench_64.jsonl, glue/MRPC and wikitext-2-raw. The peers need the `benchmarks` extra.
docs/performance.md describes the contests. For a GPU, see benchmarks/gpu.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.harness import with_spread
from benchmarks.throughput import report, suite
from benchmarks.throughput.measuring import Contest, Measurement
from benchmarks.throughput.suite import Entry


def entries_of(name: str, options: argparse.Namespace) -> list[Entry]:
    """With `--tune`, the peers are tried on a short run, and only the best of them stays, at its best size."""
    bf16 = options.precision == "bf16"
    entries = suite.entries(name, options.data, options.steps, bf16=bf16)
    if options.peer:
        entries = [entries[0], *(entry for entry in entries[1:] if options.peer in entry.name)]
    if not options.tune or not any(entry.sizes for entry in entries):
        return entries
    short = Contest(suite.entries(name, options.data, steps=1, bf16=bf16))
    runs = sorted((short.tuned(entry) for entry in short.entries if entry.sizes), key=lambda run: run.cost)
    report.table(f"{name}, the peers at their best sizes", [runs])
    return [entries[0], *(replace(entry, size=runs[0].size) for entry in entries if entry.name == runs[0].name)]


def rounds_of(name: str, options: argparse.Namespace) -> list[list[Measurement]]:
    kept = options.folder / f"{name}-{options.precision}-{options.steps}.json" if options.folder else None
    earlier = json.loads(kept.read_text()) if kept and kept.exists() else []
    rounds = [[Measurement(**run) for run in runs] for runs in earlier]
    if len(rounds) >= options.rounds:
        return rounds
    if rounds:
        entries = suite.entries(name, options.data, options.steps, bf16=options.precision == "bf16")
        sizes = {run.name: run.size for run in rounds[0]}
        contest = Contest([replace(entry, size=sizes[entry.name]) for entry in entries if entry.name in sizes])
    else:
        contest = Contest(entries_of(name, options))
    while len(rounds) < options.rounds:
        rounds.append([contest.measure(entry) for entry in contest.entries])
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps([[asdict(run) for run in runs] for runs in rounds]))
    return rounds


def seconds_for_help() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "finetune.cli", "clm", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--contests", nargs="+", choices=suite.NAMES, default=suite.NAMES)
    parser.add_argument("--steps", type=int, default=4, help="Of 16 rows of Dolly; the other contests scale with it.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--tune", action="store_true", help="Find each peer's best micro-batch, and keep the best peer."
    )
    parser.add_argument("--peer", help="Run only the peers that have this in their names, such as padding-free.")
    parser.add_argument("--folder", type=Path, help="Keeps rounds, to go on after a stop. Empty it after any change.")
    options = parser.parse_args()
    for name in options.contests:
        rounds = rounds_of(name, options)
        if name == "launch":
            report.launch_table(rounds)
            print(f"\n`finetune clm --help`: {with_spread([seconds_for_help() for _ in range(5)], '.2f')} s.")
        else:
            report.table(name, rounds)


if __name__ == "__main__":
    main()
