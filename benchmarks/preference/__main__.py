"""Preference tuning on a CPU, against TRL's DPOTrainer, on the same pairs, precision and global batch.

    python -m benchmarks.preference tune --data DIR --results FILE
    python -m benchmarks.preference speed --data DIR --results FILE
    python -m benchmarks.preference quality --data DIR --results FILE

`tune` finds TRL's fastest settings, which the other two use. `speed` measures the time and memory of one epoch.
`quality` runs SFT and then DPO, and evaluates on held-out pairs.

DIR holds qa_feedback_pairs and pandalm_pairs, each with train.jsonl and test.jsonl. FILE keeps every finished
measurement, so a command continues after a stop, or prints its table again. Remove it after any change to the code.
TRL comes with the `benchmarks` extra, and docs/performance.md describes the method.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.results import Results
from benchmarks.preference.quality import compare_quality, drawn_pairs
from benchmarks.preference.speed import compare_speed
from benchmarks.preference.tuning import best_settings, tune
from benchmarks.preference.work import Work, first_pairs, longest_first, read_pairs


class Sizes(NamedTuple):
    """Numbers of pairs."""

    trial: int
    speed: int
    quality: int


# Chosen so that all three commands take about an hour on two cores.
_SIZES = {"qa_feedback_pairs": Sizes(4, 16, 64), "pandalm_pairs": Sizes(8, 48, 192)}
_QUALITY_DATA_SET = "pandalm_pairs"


def run(data_set: str, options: argparse.Namespace) -> None:
    sizes, results = _SIZES[data_set], Results(options.results)
    pairs = read_pairs(options.data / data_set / "train.jsonl")
    work = Work(options.model, options.precision == "bf16", options.global_batch_size)
    if options.command == "quality":
        work = replace(
            work,
            pairs=drawn_pairs(pairs, options.pairs or sizes.quality, work.batch_size),
            held_out=read_pairs(options.data / data_set / "test.jsonl"),
        )
        compare_quality(data_set, work, best_settings(data_set, work, results), results)
        return
    # The best that grouping by length could do for TRL. Both sides get this order, so their losses can be compared.
    work = replace(work, pairs=longest_first(first_pairs(pairs, options.pairs or sizes.speed)))
    if options.command == "tune":
        tune(data_set, work, sizes.trial, results)
    else:
        settings = best_settings(data_set, work, results)
        compare_speed(data_set, work, settings, results, rounds=options.rounds, patched_rounds=options.patched_rounds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("tune", "speed", "quality"))
    parser.add_argument("--data", required=True, type=Path, metavar="DIR")
    parser.add_argument("--results", required=True, type=Path, metavar="FILE")
    parser.add_argument(
        "--data_sets", nargs="+", choices=list(_SIZES), help=f"Default: both, and for `quality` {_QUALITY_DATA_SET}."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--global_batch_size", type=int, choices=(2, 4, 8, 16, 32), default=8)
    parser.add_argument("--pairs", type=int, help="How many pairs to train on. The default depends on the data set.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--patched_rounds",
        type=int,
        default=1,
        help="In how many rounds TRL also runs with a patch that makes it score only the answers, as it does on a GPU.",
    )
    options = parser.parse_args(argv)
    if options.pairs is not None and (options.pairs < 1 or options.pairs % options.global_batch_size):
        parser.error(f"--pairs must be a positive multiple of --global_batch_size, {options.global_batch_size}.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for data_set in options.data_sets or ([_QUALITY_DATA_SET] if options.command == "quality" else _SIZES):
        run(data_set, options)


if __name__ == "__main__":
    main()
