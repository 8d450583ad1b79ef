"""The time and peak memory of one epoch of DPO, with the reference pass, in rounds in which the sides take turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.results import Record, Results
from benchmarks.harness import print_table, with_spread
from benchmarks.preference import baseline, ours
from benchmarks.preference.baseline import TrlSettings
from benchmarks.preference.process import in_a_new_process
from benchmarks.preference.work import Run, Work

_OURS = "ds-finetune"

Rounds = Mapping[int, Record]
"""One side's runs, by the number of their round."""


def compare_speed(
    data_set: str, work: Work, settings: TrlSettings, results: Results, *, rounds: int, patched_rounds: int
) -> None:
    """Measures the runs that `results` lacks. TRL with its patch runs only in the first `patched_rounds` rounds."""
    patched = replace(settings, scores_only_answers=True)
    sides: dict[str, tuple[Callable[[Work, Path], Run], int]] = {
        str(settings): (partial(baseline.dpo, settings=settings), rounds),
        _OURS: (ours.dpo, rounds),
        str(patched): (partial(baseline.dpo, settings=patched), patched_rounds),
    }
    measured: dict[str, dict[int, Record]] = {_OURS: {}}
    for number in range(rounds):
        for name in [name for name, (_, own_rounds) in sides.items() if number < own_rounds]:
            case = f"speed/{data_set}/{work.name}/{name}/{number}"
            if case not in results.latest():
                launched = time.time()
                run = in_a_new_process(sides[name][0], work)
                assert len(run.steps) == work.steps
                results.append(case, launched=launched, **asdict(run))
            measured.setdefault(name, {})[number] = results.latest()[case]
    print(f"\n{data_set}: {work.name}")
    rows = [_cells(name, runs, measured[_OURS]) for name, runs in measured.items()]
    print_table(list(rows[0]), (list(row.values()) for row in rows))


def _cells(name: str, runs: Rounds, our_runs: Rounds) -> dict[str, str]:
    """Medians and ranges. A ratio compares the runs of one round."""
    slower = [_seconds(run) / _seconds(our_runs[number]) for number, run in runs.items()]
    memory = [our_runs[number]["peak_bytes"] / run["peak_bytes"] for number, run in runs.items()]
    steps = runs[0]["steps"]
    return {
        "": name,
        "Seconds": with_spread([_seconds(run) for run in runs.values()], ".1f"),
        "Times slower": with_spread(slower, ".2f"),
        "Seconds from launch": f"{statistics.median(run['ended'] - run['launched'] for run in runs.values()):.0f}",
        "Peak memory": f"{statistics.median(run['peak_bytes'] for run in runs.values()) / 1e9:.2f} GB",
        "ds-finetune's share of it": f"{statistics.median(memory):.2f}",
        "First `logps/chosen`": f"{steps[0]['logps/chosen']:.1f}",
        "Last loss": f"{steps[-1]['loss']:.3f}",
    }


def _seconds(run: Record) -> float:
    return float(run["ended"] - run["started"])
