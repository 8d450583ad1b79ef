"""The tag, qa, mlm and seq2seq jobs against transformers' Trainer, in bf16 on a CPU.

    python -m benchmarks.tasks speed --data DIR [--cases tag qa] [--rounds 3]
    python -m benchmarks.tasks scores --data DIR [--cases tag qa]

DIR holds wnut17, squad_xquad_en, wikitext-2-raw, scitldr and ntrex_en_de. docs/performance.md gives the method.
"""

import argparse
import multiprocessing
import os
import statistics
from pathlib import Path

from benchmarks.harness import print_table, with_spread
from benchmarks.tasks.cases import BATCH, CASES, Case
from benchmarks.tasks.process import measure


def best_micro_batch(case: Case, data: Path) -> int:
    """A smaller one has less padding. It is halved for as long as that is faster."""
    size, seconds = BATCH, measure("baseline", case, data, scores=False).seconds
    while (
        size > 1 and (halved := measure("baseline", case, data, scores=False, micro_batch=size // 2).seconds) < seconds
    ):
        size, seconds = size // 2, halved
    return size


def speed(name: str, data: Path, rounds: int) -> list[str]:
    case, ours, theirs = CASES[name], [], []
    size = best_micro_batch(case, data)
    for _ in range(rounds):
        ours.append(measure("ours", case, data, scores=False))
        theirs.append(measure("baseline", case, data, scores=False, micro_batch=size))
    seconds = [with_spread([run.seconds for run in runs], ".1f") for runs in (ours, theirs)]
    ratio = with_spread([other.seconds / own.seconds for own, other in zip(ours, theirs, strict=True)], ".2f")
    memory = (f"{statistics.median(run.peak_bytes for run in runs) / 1e9:.2f}" for runs in (ours, theirs))
    return [name, *seconds, str(size), ratio, " and ".join(memory)]


def scores(name: str, data: Path) -> list[list[str]]:
    ours, theirs = (measure(trainer, CASES[name], data, scores=True).scores for trainer in ("ours", "baseline"))
    return [[name, metric, f"{ours[metric]:.4g}", f"{value:.4g}"] for metric, value in theirs.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "scores"))
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # ds-finetune turns huge pages on by itself. The Trainer's user could too, so both get them.
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", CUDA_VISIBLE_DEVICES="")
    multiprocessing.set_forkserver_preload(["transformers.trainer", "engines.api"])
    if options.what == "speed":
        columns = ("", "Seconds", "The Trainer's", "Its micro-batch", "Times as fast", "Peak GB of each")
        print_table(columns, [speed(name, options.data, options.rounds) for name in options.cases])
    else:
        rows = [row for name in options.cases for row in scores(name, options.data)]
        print_table(("", "Metric", "ds-finetune", "Trainer"), rows)


if __name__ == "__main__":
    main()
