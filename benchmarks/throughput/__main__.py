"""Speed and memory beside transformers' Trainer and TRL, on the same rows, precision, threads and global batch.

    python -m benchmarks.throughput --data DIR [--contests clm lora] [--chart throughput.png]

DIR holds dolly/bench_64.jsonl, glue/MRPC and wikitext-2-raw. The peers need the `benchmarks` extra. `billion` is for a
GPU. docs/performance.md describes the contests.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import on_fresh_ranks, with_spread
from benchmarks.throughput import contests, report
from benchmarks.throughput.measuring import Contest, Measurement
from benchmarks.throughput.work import save_billion


def rounds_of(name: str, options: argparse.Namespace) -> list[list[Measurement]]:
    kept = options.folder / f"{name}-{options.steps}.json" if options.folder else None
    earlier = json.loads(kept.read_text()) if kept and kept.exists() else []
    rounds = [[Measurement(**run) for run in runs] for runs in earlier]
    if len(rounds) >= options.rounds:
        return rounds
    with tempfile.TemporaryDirectory() as scratch:
        if name == "billion":
            on_fresh_ranks(1, save_billion, contests.SMOL, Path(scratch))
        contest = Contest(contests.entries(name, options.data, options.steps, Path(scratch)))
        if options.tune:
            contest.tune()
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
    parser.add_argument("--contests", nargs="+", choices=contests.NAMES, default=contests.ON_A_CPU)
    parser.add_argument("--steps", type=int, default=4, help="Of 16 rows of Dolly; the other contests scale with it.")
    parser.add_argument("--rounds", type=int, default=3)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--tune", action="store_true", help="First find each peer's fastest size of a pass.")
    either.add_argument("--folder", type=Path, help="Keeps rounds, to go on after a stop. Empty it after any change.")
    parser.add_argument("--chart")
    options = parser.parse_args()
    results = {}
    for name in options.contests:
        results[name] = rounds_of(name, options)
        report.table(name, results[name])
        if name == "launch":
            print(f"\n`finetune clm --help`: {with_spread([seconds_for_help() for _ in range(5)], '.2f')} s.")
    if options.chart:
        report.chart(results, options.chart)


if __name__ == "__main__":
    main()
