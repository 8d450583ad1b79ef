"""Kills runs at random moments, resumes each on another layout, and compares it with an uninterrupted run.

    python -m benchmarks.soak FOLDER [--kills 1000] [--jobs clm lora ...]

FOLDER keeps the results, so the command can be stopped and continued. It exits with 1 if any run failed a check.
"""

import argparse
import itertools
import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.soak.chain import Chain, killed_run
from benchmarks.soak.jobs import JOBS, write_inputs

_KILLS_PER_RUN = 10


def summarise(chains: list[Chain]) -> None:
    kills = [(chain.job, *kill) for chain in chains for kill in chain.kills]
    for column, title in enumerate(("Job", "Killed in", "Layout")):
        counts = Counter(kill[column] for kill in kills).most_common()
        print_table((title, "Kills"), ((name, str(count)) for name, count in counts))
        print()
    failed = sum(bool(chain.faults) for chain in chains)
    print(
        f"{len(kills):,} kills in {len(chains)} runs, of which {failed} failed a check. The largest difference from an "
        f"uninterrupted run is {max(chain.weight_gap for chain in chains):.1e} in a weight (absolute), "
        f"and {max(chain.metric_gap for chain in chains):.1e} in a metric (relative)."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    folder, record = options.folder.resolve(), options.folder / "runs.jsonl"
    if not record.exists():
        write_inputs(folder)
        record.touch()
    chains = [Chain(**json.loads(line)) for line in record.read_text().splitlines()]
    done = {(chain.seed, chain.job) for chain in chains}
    runs = ((seed, job) for seed in itertools.count() for job in options.jobs if (seed, job) not in done)
    while sum(len(chain.kills) for chain in chains) < options.kills:
        seed, job = next(runs)
        chain = killed_run(folder, job, seed, _KILLS_PER_RUN)
        chains.append(chain)
        with record.open("a") as file:
            print(json.dumps(asdict(chain)), file=file)
        print(f"{job}-{seed}: {len(chain.kills)} kills. {'; '.join(chain.faults)}", file=sys.stderr)
    summarise(chains)
    return int(any(chain.faults for chain in chains))


if __name__ == "__main__":
    sys.exit(main())
