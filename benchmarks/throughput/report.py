"""A contest's rounds as a table, and several contests' as a chart."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.harness import print_table, with_spread
from benchmarks.throughput.measuring import Measurement

Rounds = Sequence[Sequence[Measurement]]

_TITLES = {"clm": "SmolLM2-135M", "lora": "SmolLM2-135M, LoRA", "classify": "BERT-base", "billion": "Llama, 1B"}


def table(contest: str, rounds: Rounds) -> None:
    """Medians and ranges. A ratio compares the runs of one round."""
    by_entry = list(zip(*rounds, strict=True))
    print(f"\n{contest}: {len(rounds)} rounds of {rounds[0][0].tokens:,} tokens")
    if contest == "launch":
        seconds = ([runs[0].name, with_spread([run.seconds_from_launch for run in runs], ".1f")] for runs in by_entry)
        print_table(("", "Seconds to the first step's end"), seconds)
        return

    def cells(runs: Sequence[Measurement]) -> list[str]:
        return [
            runs[0].name + ("" if runs[0].size is None else f", {runs[0].size} a pass"),
            with_spread(_speeds(runs), ".0f"),
            with_spread([first / own for first, own in zip(_speeds(by_entry[0]), _speeds(runs), strict=True)], ".2f"),
            f"{statistics.median(run.flops / run.rate / run.seconds for run in runs):.0%}",
            f"{_gigabytes(runs):.2f} GB",
            f"{runs[0].losses[0]:.4f}, {runs[0].losses[-1]:.4f} ({len(runs[0].losses)})",
        ]

    columns = ("", "Tokens/s", "Times slower", "Of the limit", "Peak memory", "First and last loss (steps)")
    print_table(columns, map(cells, by_entry))
    rates = (f"{with_spread([run.rate / 1e9 for run in runs], '.0f')}" for runs in by_entry)
    print(f"\nGFLOP/s of matrix products after those runs: {', '.join(rates)}.")


def chart(contests: Mapping[str, Rounds], path: str) -> None:
    from matplotlib.figure import Figure

    shown = {title: contests[name] for name, title in _TITLES.items() if name in contests}
    figure = Figure(figsize=(9, 0.4 + 1.8 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), 2, sharey="row", squeeze=False)
    for (speed, memory), (title, rounds) in zip(grid, shown.items(), strict=True):
        by_entry = list(zip(*rounds, strict=True))[::-1]
        names, colours = [runs[0].name for runs in by_entry], ["silver"] * (len(by_entry) - 1) + ["tab:blue"]
        speed.barh(names, [statistics.median(_speeds(runs)) for runs in by_entry], color=colours)
        for runs in by_entry:
            speed.plot(_speeds(runs), [runs[0].name] * len(runs), "k.", markersize=4)
        memory.barh(names, [_gigabytes(runs) for runs in by_entry], color=colours)
        speed.set_title(f"{title}: tokens/s; a dot is a run", fontsize=10, loc="left")
        memory.set_title("Peak memory, GB", fontsize=10, loc="left")
    figure.savefig(path, dpi=100)


def _speeds(runs: Sequence[Measurement]) -> list[float]:
    return [run.tokens / run.seconds for run in runs]


def _gigabytes(runs: Sequence[Measurement]) -> float:
    return statistics.median(run.peak_bytes for run in runs) / 1e9
