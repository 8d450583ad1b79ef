"""SFT and then DPO, by each side on its own from the same base model, judged on held-out pairs."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.results import Record, Results
from benchmarks.harness import print_table
from benchmarks.preference import baseline, ours
from benchmarks.preference.baseline import TrlSettings
from benchmarks.preference.process import in_a_new_process
from benchmarks.preference.work import Pair, Run, Work, first_pairs, longest_first


def drawn_pairs(pairs: Sequence[Pair], count: int, batch_size: int) -> list[Pair]:
    """A seeded sample. Each step's pairs are sorted, which spares TRL some padding and changes no gradient."""
    drawn = first_pairs(random.Random(0).sample(pairs, len(pairs)), count)
    return [pair for start in range(0, count, batch_size) for pair in longest_first(drawn[start : start + batch_size])]


def compare_quality(data_set: str, work: Work, settings: TrlSettings, results: Results) -> None:
    """Runs the sides that `results` lacks."""
    # TRL's default. A reference with weights in bf16 rounds differently from the trained model, which moves rewards.
    settings = replace(settings, reference="float32")
    sides: dict[str, Callable[[Work, Path], Run]] = {
        "ds-finetune": _ours,
        "TRL": partial(_trl, settings=settings),
    }
    rows = []
    for name, side in sides.items():
        case = f"quality/{data_set}/{work.name}/{name}"
        if case not in results.latest():
            results.append(case, **asdict(in_a_new_process(side, work)))
        rows.append(_cells(name, results.latest()[case], len(work.held_out)))
    print(f"\nSFT and then DPO on {data_set}: {work.name}, {len(work.held_out)} held out")
    print_table(list(rows[0]), (list(row.values()) for row in rows))


def _ours(work: Work, folder: Path) -> Run:
    return ours.dpo(replace(work, model=str(ours.sft(work, folder))), folder)


def _trl(work: Work, folder: Path, settings: TrlSettings) -> Run:
    return baseline.dpo(replace(work, model=str(baseline.sft(work, folder, settings))), folder, settings)


def _cells(name: str, run: Record, held_out_count: int) -> dict[str, str]:
    metrics = run["held_out"]
    accuracy = metrics["rewards/accuracies"]
    standard_error = math.sqrt(accuracy * (1 - accuracy) / held_out_count)
    return {
        "": name,
        "Mean training loss": f"{statistics.mean(step['loss'] for step in run['steps']):.3f}",
        "Held-out loss": f"{metrics['loss']:.3f}",
        "Reward accuracy": f"{accuracy:.3f} ± {standard_error:.3f}",
        "Reward margin": f"{metrics['rewards/margins']:.3f}",
        "Rewards: chosen, rejected": f"{metrics['rewards/chosen']:.3f}, {metrics['rewards/rejected']:.3f}",
    }
