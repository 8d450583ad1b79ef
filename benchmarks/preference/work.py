"""The workload that both sides get, and the result of a run."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

BETA = 0.1
DPO_LEARNING_RATE = 1e-5
SFT_LEARNING_RATE = 5e-5
# No pair of the data sets is this long, so neither side truncates.
MAX_LENGTH = 2048

Pair = dict[str, str]
"""`prompt`, `chosen` and `rejected`."""


@dataclass(frozen=True)
class Work:
    """One epoch on `pairs`, in their order, with `batch_size` of them in a step."""

    model: str
    bf16: bool
    batch_size: int
    pairs: Sequence[Pair] = field(default=(), repr=False)
    held_out: Sequence[Pair] = field(default=(), repr=False)
    """Evaluated once, after the last step."""

    @property
    def steps(self) -> int:
        return math.ceil(len(self.pairs) / self.batch_size)

    @property
    def name(self) -> str:
        precision = "bf16" if self.bf16 else "fp32"
        return f"{self.model} in {precision}, {len(self.pairs)} pairs, {self.batch_size} per step"

    def demonstrations(self) -> list[dict[str, str]]:
        """The rows for SFT: each prompt with its chosen answer."""
        return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in self.pairs]


@dataclass(frozen=True)
class Run:
    """A run of DPO."""

    started: float
    """The time of the model's first forward pass, which is the reference's."""
    ended: float
    """The time of the last step's end, if there are no held-out pairs."""
    peak_bytes: int
    steps: list[dict[str, float]]
    """What was logged for each step."""
    held_out: dict[str, float]
    """The metrics of the held-out pairs, without a prefix."""


def read_pairs(path: Path) -> list[Pair]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def first_pairs(pairs: Sequence[Pair], count: int) -> list[Pair]:
    if len(pairs) < count:
        raise SystemExit(f"{count} pairs were asked for, but the data set has only {len(pairs)}. Ask for fewer.")
    return list(pairs[:count])


def longest_first(pairs: Sequence[Pair]) -> list[Pair]:
    """Sorted by the length that TRL pads a pair to, in characters."""
    return sorted(pairs, key=lambda pair: -len(pair["prompt"]) - max(len(pair["chosen"]), len(pair["rejected"])))
