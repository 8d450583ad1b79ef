"""Finding validation and test examples that are also trained on."""

import logging
from collections.abc import Sequence

import numpy as np

from finetune.inputs.cache.table import Table
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)


def count_overlap(table: Table, training: Sequence[Table]) -> int:
    """How many of the examples of `table` are in any of the `training` tables."""
    return int(np.isin(table.digests, np.concatenate([source.digests for source in training])).sum())


def warn_of_overlap(name: str, table: Table | None, training: Sequence[Table]) -> None:
    """`name` says what `table` is for, such as "validation"."""
    if table is not None and (shared := count_overlap(table, training)):
        logger.warning(
            "%s of %s also in the training set, so the %s loss will look better than it is.",
            f"{shared:,}",
            counted(len(table), f"{name} example") + (" is" if shared == 1 else " are"),
            name,
        )
