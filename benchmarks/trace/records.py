"""What a traced step did."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["matmul", "attention", "collective", "other"]
Site = tuple[str, str]
"""An operator's name, and the source line that called it."""


class Kernel(NamedTuple):
    """An eager operator on the device, or a launch of Triton's. Views and bare allocations are not kernels."""

    name: str
    source: str
    """The nearest line outside torch; or for a backward operator of torch's own, the autograd node."""
    kind: Kind
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that it takes, then of those that it returns."""
    counted: int
    """The bytes of those tensors. So `add_` counts its own twice, and fused AdamW 16 per parameter.

    A tensor that is only overwritten, as by `copy_`, counts once. A lookup counts the values that it touches.
    """
    traffic: int
    """The bytes that it reads and writes. For fused AdamW, 28 per parameter; for a collective, the unsharded size."""


@dataclass
class Trace:
    kernels: list[Kernel] = field(default_factory=list)
    waits: list[Site] = field(default_factory=list)
    """Each time that the host waits for the device."""
    host_collectives: list[Site] = field(default_factory=list)
    transferred: int = 0
    """The bytes copied between the host and the device."""
    peak: int = 0
    """The most bytes that the device's tensors hold at once."""
    held_at_peak: dict[Site, int] = field(default_factory=dict)
    """Those bytes, by what allocated them."""
    pinned: int = 0
    """The bytes of host memory that the run has pinned."""
    parameters: int = 0
    trainable: int = 0
