"""A benchmark's rounds as a table."""

import statistics
from collections.abc import Sequence

from benchmarks.harness import print_table, with_spread
from benchmarks.throughput.measuring import Measurement

Rounds = Sequence[Sequence[Measurement]]


def table(title: str, rounds: Rounds) -> None:
    """Medians and ranges. A ratio compares the runs of one round."""
    by_variant, first = list(zip(*rounds, strict=True)), rounds[0][0]
    print(f"\n{title}: {len(rounds)} rounds of {first.tokens:,} tokens")
    if first.is_emulated:
        print("This processor has no bf16 instructions, so only the time outside matmuls and attention is compared.")
    rows = [_cells(runs, by_variant[0]) for runs in by_variant]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    rates = (f"{with_spread([run.rate / 1e9 for run in runs], '.0f')}" for runs in by_variant)
    print(f"\nGFLOP/s of matrix multiplications after those runs: {', '.join(rates)}.", flush=True)


def launch_table(rounds: Rounds) -> None:
    by_variant = zip(*rounds, strict=True)
    seconds = ([runs[0].name, with_spread([run.seconds_from_launch for run in runs], ".1f")] for runs in by_variant)
    print_table(("", "Seconds to the first step's end"), seconds)


def _cells(runs: Sequence[Measurement], reference: Sequence[Measurement]) -> dict[str, str]:
    first = runs[0]
    ratio = with_spread([own.cost / other.cost for own, other in zip(runs, reference, strict=True)], ".2f")
    cells = {"": first.name + ("" if first.size is None else f", {first.size} per micro-batch")}
    if first.is_emulated:
        cells |= {"Seconds outside": with_spread([run.overhead for run in runs], ".1f"), "Times as long": ratio}
    else:
        cells |= {
            "Tokens/s": with_spread([run.tokens / run.seconds for run in runs], ".0f"),
            "Times slower": ratio,
            "Of the limit": f"{statistics.median(run.flops / run.rate / run.seconds for run in runs):.0%}",
            "Matmuls": f"{statistics.median(run.matmul_seconds / run.seconds for run in runs):.0%}",
            "Attention": f"{statistics.median(run.attention_seconds / run.seconds for run in runs):.0%}",
        }
    return cells | {
        "Peak memory": f"{statistics.median(run.peak_bytes for run in runs) / 1e9:.2f} GB",
        "First and last loss": f"{first.losses[0]:.4f}, {first.losses[-1]:.4f}",
    }
