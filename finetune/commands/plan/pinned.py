"""The sizes of offload's pinned buffers."""

import math
from collections.abc import Iterable, Iterator


def block(size: float) -> int:
    """torch's allocator of pinned memory rounds each request up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length()


def sub_groups(sizes: Iterable[int], ranks: int, least: float) -> Iterator[int]:
    """ZeRO-3 closes a group of parameters once a rank's shares of them have `least` values."""
    group = 0
    for size in sizes:
        group += math.ceil(size / ranks)
        if group >= least:
            yield group
            group = 0
    if group:
        yield group
