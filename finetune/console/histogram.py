"""Counts drawn as bars of plain text."""

import math
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

_BAR_WIDTH = 40
_MAX_BINS = 10


def bar_chart(counts: Mapping[str, int]) -> list[str]:
    """Return a line for each label. Any count above zero gets a visible bar."""
    label_width, largest = max(map(len, counts), default=0), max(counts.values(), default=0)
    count_width = len(f"{largest:,}")
    lines = []
    for label, count in counts.items():
        bar = "#" * math.ceil(_BAR_WIDTH * count / (largest or 1))
        lines.append(f"  {label:>{label_width}}  {count:>{count_width},}  {bar}".rstrip())
    return lines


def length_histogram(lengths: npt.ArrayLike) -> list[str]:
    """Return the distribution of lengths in tokens: a summary line, then up to ten bins of equal width."""
    values = np.asarray(lengths, np.int64)
    shortest, longest = int(values.min()), int(values.max())
    width = math.ceil((longest - shortest + 1) / _MAX_BINS)
    bins = {}
    for index, count in enumerate(np.bincount((values - shortest) // width)):
        low = shortest + index * width
        high = min(low + width - 1, longest)
        bins[f"{low:,}" if low == high else f"{low:,}-{high:,}"] = int(count)
    summary = f"Length in tokens: shortest {shortest:,}, median {np.median(values):,.0f}, longest {longest:,}"
    return [summary, *bar_chart(bins)]
