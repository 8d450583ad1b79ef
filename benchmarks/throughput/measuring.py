"""Runs a contest's entries in turn, each in new processes."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.harness import on_fresh_ranks
from benchmarks.throughput.contests import Entry
from benchmarks.throughput.limit import matrix_flops, product_rate
from benchmarks.throughput.work import Work, tokenised


@dataclass(frozen=True)
class Measurement:
    """`rate` is that of matrix products just after the run, on all its ranks at once."""

    name: str
    size: int | None
    tokens: int
    flops: float
    rate: float
    seconds: float
    seconds_from_launch: float
    peak_bytes: int
    losses: list[float]


class Contest:
    def __init__(self, entries: Sequence[Entry]) -> None:
        works = {repr(entry.work): entry.work for entry in entries}
        (prepared,) = on_fresh_ranks(1, _prepared, works)
        self._flops = {key: flops for key, (_, flops) in prepared.items()}
        self.entries = [replace(entry, work=prepared[repr(entry.work)][0]) for entry in entries]

    def tune(self) -> None:
        """Give each peer the fastest of its sizes, by one run of each."""
        for place, entry in enumerate(self.entries):
            if entry.sizes:
                tries = (replace(entry, size=size) for size in entry.sizes)
                self.entries[place] = min(tries, key=lambda trial: self.measure(trial).seconds)

    def measure(self, entry: Entry) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            launched = time.time()
            ranks = on_fresh_ranks(entry.ranks, _run, entry, Path(folder))
        run, rate = ranks[0][0], sum(rate for _, rate in ranks)
        run["seconds_from_launch"] = run.pop("ended") - launched
        result = Measurement(entry.name, entry.size, entry.work.tokens, self._flops[repr(entry.work)], rate, **run)
        print(result, file=sys.stderr)
        return result


def _prepared(works: dict[str, Work]) -> dict[str, tuple[Work, float]]:
    with_rows = {key: replace(work, rows=tokenised(work)) for key, work in works.items()}
    return {key: (work, matrix_flops(work)) for key, work in with_rows.items()}


def _run(entry: Entry, folder: Path) -> tuple[dict, float]:
    # This product turns huge pages on by itself. A peer's user could, so the peers get them too.
    os.environ.update({"THP_MEM_ALLOC_ENABLE": "1", **entry.variables})
    if not entry.work.zero2:
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    run = entry.run(entry.work, folder, **({} if entry.size is None else {"size": entry.size}))
    return asdict(run), product_rate(bf16=entry.work.bf16)
