"""Drawing validation examples out of a table of training examples."""

import logging

import numpy as np
import xxhash

from engines.errors import UsageError
from finetune.inputs.cache.table import Table
from finetune.inputs.options import DataOptions
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)

SAME_ROW = "same_row"
"""An optional column. An example with a value in it is held out together with the example before it."""


def hold_out(table: Table, options: DataOptions, seed: int) -> tuple[Table, Table]:
    """The training and the validation examples, each within its `max_*_samples`.

    They are drawn by a hash of their tokens and the seed, which no library upgrade changes.
    """
    assert options.validation_split_percentage is not None
    is_first = table.lengths(SAME_ROW) == 0 if SAME_ROW in table.columns else np.ones(len(table), bool)
    digests = table.digests[is_first]
    if len(digests) < 2:
        raise UsageError("--validation_split_percentage needs at least two examples, and the data gives one.")
    count = min(max(round(len(digests) * options.validation_split_percentage / 100), 1), len(digests) - 1)
    # Multiplying by an odd number permutes the 64-bit integers.
    multiplier = np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()) | 1)
    order = np.argsort(digests * multiplier, kind="stable")
    is_held_out = np.isin(np.cumsum(is_first) - 1, order[:count])
    train, validation = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    logger.info("Holding out %s of %s for validation.", f"{len(validation):,}", counted(len(table), "example"))
    return table.select(train[: options.max_train_samples]), table.select(validation[: options.max_eval_samples])
