"""A stratified sample of the training rows, the same on every machine and in every version."""

import hashlib
from collections.abc import Iterable

import numpy as np

from engines.errors import UsageError
from finetune.inputs.labels.label_space import Target


def held_out_rows(targets: Iterable[Target], percentage: float, seed: int) -> list[int]:
    """The positions of the rows to hold out, in order.

    The rows are sorted by target, shuffled within each by a hash of the seed and their position, and taken at even
    intervals. So each class, each combination of labels, and each range of values is sampled in proportion, to within
    a row.
    """
    is_single_label = False

    def sort_keys() -> Iterable[tuple[float, int]]:
        nonlocal is_single_label
        for position, target in enumerate(targets):
            is_single_label = isinstance(target, int)
            yield _hash(repr(target)) if isinstance(target, tuple) else target, _hash(f"{seed}:{position}")

    rows = np.fromiter(sort_keys(), [("stratum", "f8"), ("shuffle", "i8")])
    order = np.lexsort((rows["shuffle"], rows["stratum"]))
    count = min(max(int(len(rows) * percentage / 100 + 0.5), 1), len(rows) - 1)
    is_held = np.zeros(len(rows), bool)
    is_held[order[(2 * np.arange(count) + 1) * len(rows) // max(2 * count, 1)]] = True
    if is_single_label:
        # A class that is held out entirely could not be learned, so its first row stays.
        _, first, strata = np.unique(rows["stratum"], return_index=True, return_inverse=True)
        is_held[first[np.bincount(strata, ~is_held) == 0]] = False
    if not is_held.any():
        raise UsageError(f"--validation_split_percentage: {len(rows)} rows are too few to hold any out.")
    return np.flatnonzero(is_held).tolist()


def _hash(text: str) -> int:
    """48 bits, which a float holds exactly."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big")
