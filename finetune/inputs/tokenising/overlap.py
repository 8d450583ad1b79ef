"""Finding validation and test examples that are also trained on."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from finetune.inputs.cache.table import Table
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)

# The training data is read once for each 64 MB of the other table's digests.
_BATCH_DIGESTS = 1 << 23


def count_overlap(table: Table, training: Sequence[Table]) -> int:
    """How many of the examples of `table` are in any of the `training` tables. One process counts them once."""
    key = ["overlap", [source.fingerprint for source in training]]
    return table.remembered(key, lambda: sum(_count_in(batch, training) for batch in _sorted_batches(table)))


def warn_of_overlap(name: str, table: Table | None, training: Sequence[Table]) -> None:
    """`name` says what `table` is for, such as "validation"."""
    if table is not None and (shared := count_overlap(table, training)):
        logger.warning(
            "%s of %s also in the training set, so the %s loss will look better than it is.",
            f"{shared:,}",
            counted(len(table), f"{name} example") + (" is" if shared == 1 else " are"),
            name,
        )


def without_held_out(source: str, table: Table, held_out: Mapping[str, Table]) -> Table:
    """A source's training examples, without those that another source of the mixture also has and holds out."""
    others = [theirs for name, theirs in held_out.items() if name != source and count_overlap(theirs, [table])]
    if not others:
        return table

    def is_kept() -> Iterator[np.ndarray]:
        digests = np.concatenate([chunk for theirs in others for chunk in theirs.digest_chunks()])
        return (~np.isin(chunk, digests) for chunk in table.digest_chunks())

    kept = table.select(["without", [theirs.fingerprint for theirs in others]], is_kept)
    logger.info(
        "%s: not training on %s that another source holds out.", source, counted(len(table) - len(kept), "example")
    )
    return kept


def _sorted_batches(table: Table) -> Iterator[np.ndarray]:
    for chunks in batched_by_size(table.digest_chunks(), len(table), len, _BATCH_DIGESTS):
        batch = np.concatenate(chunks)
        chunks.clear()
        batch.sort()
        yield batch


def _count_in(batch: np.ndarray, training: Sequence[Table]) -> int:
    """How many of the sorted digests are in the training tables."""
    is_found = np.zeros(len(batch), bool)
    for source in training:
        for chunk in source.digest_chunks():
            # Searching in order is several times quicker.
            digests = np.sort(chunk)
            places = np.minimum(np.searchsorted(batch, digests), len(batch) - 1)
            is_found[places[batch[places] == digests]] = True
    # Of equal digests, only the first was marked.
    firsts = np.flatnonzero(is_found)
    return int((np.searchsorted(batch, batch[firsts], side="right") - firsts).sum())
