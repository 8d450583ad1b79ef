"""Runs a contest's entries in turn, each in new processes."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import on_fresh_ranks
from benchmarks.throughput.limit import matrix_flops, product_rate
from benchmarks.throughput.suite import Entry
from benchmarks.throughput.work import Work, tokenised


@dataclass(frozen=True)
class Measurement:
    """`rate` is that of matrix multiplications just after the run, on all its ranks at once."""

    name: str
    size: int | None
    tokens: int
    flops: float
    rate: float
    seconds: float
    matmul_seconds: float
    attention_seconds: float
    is_emulated: bool
    """Whether the run is in bf16 on a processor that has no instructions for it."""
    seconds_from_launch: float
    peak_bytes: int
    losses: list[float]

    @property
    def overhead(self) -> float:
        return self.seconds - self.matmul_seconds - self.attention_seconds

    @property
    def cost(self) -> float:
        """What contenders are compared by, for each token."""
        return (self.overhead if self.is_emulated else self.seconds) / self.tokens


class Contest:
    def __init__(self, entries: Sequence[Entry]) -> None:
        works = {repr(entry.work): entry.work for entry in entries}
        (prepared,) = on_fresh_ranks(1, _prepared, works)
        self._flops = {key: flops for key, (_, flops) in prepared.items()}
        self.entries = [replace(entry, work=prepared[repr(entry.work)][0]) for entry in entries]

    def tuned(self, entry: Entry) -> Measurement:
        """The run at a peer's best size. The search goes from its own size to the neighbours, while they gain."""
        assert entry.size is not None
        runs: dict[int, Measurement] = {}
        best = entry.size
        while True:
            place = entry.sizes.index(best)
            untried = [size for size in entry.sizes[max(place - 1, 0) : place + 2] if size not in runs]
            if not untried:
                return runs[best]
            runs |= {size: self.measure(replace(entry, size=size)) for size in untried}
            best = min(runs, key=lambda size: runs[size].cost)

    def measure(self, entry: Entry) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            launched = time.time()
            ranks = on_fresh_ranks(entry.ranks, _run, entry, Path(folder))
        run: dict[str, Any] = ranks[0] | {
            "rate": sum(rank["rate"] for rank in ranks),
            "flops": self._flops[repr(entry.work)],
        }
        run["seconds_from_launch"] = run.pop("ended") - launched
        result = Measurement(entry.name, entry.size, entry.work.tokens, **run)
        print(result, file=sys.stderr)
        return result


def _prepared(works: dict[str, Work]) -> dict[str, tuple[Work, float]]:
    with_rows = {key: replace(work, rows=tokenised(work)) for key, work in works.items()}
    return {key: (work, matrix_flops(work)) for key, work in with_rows.items()}


def _run(entry: Entry, folder: Path) -> dict[str, Any]:
    # This product turns huge pages on by itself. A peer's user could, so the peers get them too.
    os.environ.update({"THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": "", **entry.variables})
    if not entry.work.zero2:
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    # torch reads those variables as it is imported.
    import torch

    from benchmarks.throughput.stopwatch import Stopwatch
    from engines.config.precision import has_bf16

    is_emulated = entry.work.bf16 and not has_bf16(torch.device("cpu"))
    stopwatch = Stopwatch(widens=is_emulated)
    with stopwatch.running():
        run = entry.run(entry.work, folder, **({} if entry.size is None else {"size": entry.size}))
    steps = run.ended - run.seconds, run.ended
    return {
        **asdict(run),
        **{f"{kind}_seconds": stopwatch.seconds(kind, *steps) for kind in ("matmul", "attention")},
        "is_emulated": is_emulated,
        "rate": product_rate(bf16=entry.work.bf16 and not is_emulated),
    }
