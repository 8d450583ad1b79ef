"""What each value of `--optim` costs, and whether its result depends on the layout."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from engines.optim.adafactor import Stack

logger = logging.getLogger(__name__)

_FP32 = 4
# Two moments, each with a byte for a value and an fp32 scale for 256 of them.
_EIGHT_BITS = 2 * (1 + _FP32 / 256)


@dataclass(frozen=True)
class OptimizerKind:
    bytes_per_value: float
    """Of the state for each trainable value, which ZeRO shards."""
    is_portable: bool = True
    """Whether it gives the same result on every layout, and its state resumes on any."""
    is_paged: bool = False
    """Whether the state moves to the host when the GPU is full."""
    is_factored: bool = False

    def factor_bytes(self, shapes: Iterable[torch.Size]) -> int:
        """The further state for trainable tensors of these shapes, which ZeRO does not shard."""
        return _FP32 * sum(Stack.of(shape).factor_count for shape in shapes) if self.is_factored else 0


KINDS = {
    "adamw": OptimizerKind(2 * _FP32),
    "adamw_8bit": OptimizerKind(_EIGHT_BITS, is_portable=False),
    "paged_adamw_8bit": OptimizerKind(_EIGHT_BITS, is_portable=False, is_paged=True),
    "paged_adamw_32bit": OptimizerKind(2 * _FP32, is_paged=True),
    "adafactor": OptimizerKind(0, is_factored=True),
    "sgd": OptimizerKind(0),
}


def announce(name: str, *, is_on_host: bool) -> None:
    """Say what an optimizer that saves memory means for the result."""
    kind = KINDS[name]
    if not kind.is_portable:
        logger.info(
            "With --optim %s the result depends slightly on the layout, which decides the blocks that its state is "
            "rounded in. Its checkpoints resume only on this layout.",
            name,
        )
    elif kind.is_paged or kind.is_factored:
        logger.info("With --optim %s the result does not depend on the layout, and checkpoints resume on any.", name)
    if kind.is_paged and is_on_host:
        logger.info("The optimizer runs on the CPU, so its state is in the host's memory already and is not paged.")
