"""Runs a benchmark's variants in turn, each in new processes."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import on_fresh_ranks
from benchmarks.throughput.limit import matmul_rate, matrix_flops
from benchmarks.throughput.suite import Variant
from benchmarks.throughput.work import Work, tokenised


@dataclass(frozen=True)
class Measurement:
    """`rate` is the FLOP/s of a large matrix multiplication just after the run, summed over its ranks."""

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
        """The seconds per token by which variants are compared."""
        return (self.overhead if self.is_emulated else self.seconds) / self.tokens


class Benchmark:
    def __init__(self, variants: Sequence[Variant]) -> None:
        works = {repr(variant.work): variant.work for variant in variants}
        (prepared,) = on_fresh_ranks(1, _prepared, works)
        self._flops = {key: flops for key, (_, flops) in prepared.items()}
        self.variants = [replace(variant, work=prepared[repr(variant.work)][0]) for variant in variants]

    def tuned(self, variant: Variant) -> Measurement:
        """The run at a baseline's best size. The search moves to a neighbouring size as long as that is faster."""
        assert variant.size is not None
        runs: dict[int, Measurement] = {}
        best = variant.size
        while True:
            index = variant.sizes.index(best)
            untried = [size for size in variant.sizes[max(index - 1, 0) : index + 2] if size not in runs]
            if not untried:
                return runs[best]
            runs |= {size: self.measure(replace(variant, size=size)) for size in untried}
            best = min(runs, key=lambda size: runs[size].cost)

    def measure(self, variant: Variant) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            launched = time.time()
            ranks = on_fresh_ranks(variant.ranks, _run, variant, Path(folder))
        run: dict[str, Any] = ranks[0] | {
            "rate": sum(rank["rate"] for rank in ranks),
            "flops": self._flops[repr(variant.work)],
        }
        run["seconds_from_launch"] = run.pop("ended") - launched
        result = Measurement(variant.name, variant.size, variant.work.tokens, **run)
        print(result, file=sys.stderr)
        return result


def _prepared(works: dict[str, Work]) -> dict[str, tuple[Work, float]]:
    with_rows = {key: replace(work, rows=tokenised(work)) for key, work in works.items()}
    return {key: (work, matrix_flops(work)) for key, work in with_rows.items()}


def _run(variant: Variant, folder: Path) -> dict[str, Any]:
    # ds-finetune turns huge pages on by itself. A baseline's user could too, so the baselines get them.
    os.environ.update({"THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": "", **variant.variables})
    if not variant.work.zero2:
        del os.environ["WORLD_SIZE"], os.environ["RANK"], os.environ["LOCAL_RANK"]
    # torch reads those variables as it is imported.
    import torch

    from benchmarks.throughput.stopwatch import Stopwatch
    from engines.config.precision import has_bf16

    is_emulated = variant.work.bf16 and not has_bf16(torch.device("cpu"))
    stopwatch = Stopwatch(widens=is_emulated)
    with stopwatch.running():
        run = variant.run(variant.work, folder, **({} if variant.size is None else {"size": variant.size}))
    steps = run.ended - run.seconds, run.ended
    return {
        **asdict(run),
        **{f"{kind}_seconds": stopwatch.seconds(kind, *steps) for kind in ("matmul", "attention")},
        "is_emulated": is_emulated,
        "rate": matmul_rate(bf16=variant.work.bf16 and not is_emulated),
    }
