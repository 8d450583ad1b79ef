"""Preference examples as they are stored in the cache, and as an objective is given them."""

import itertools
from typing import Any

import numpy as np

from finetune.inputs.cache.table import Table, compact_dtype
from finetune.inputs.pairs.options import Form
from finetune.inputs.tokenising.hold_out import SAME_ROW
from finetune.inputs.tokenising.splits import TableDataset

ID_KEYS: dict[Form, tuple[str, ...]] = {
    "pairs": ("prompt_ids", "chosen_ids", "rejected_ids"),
    "unpaired": ("prompt_ids", "completion_ids"),
    "texts": ("chosen_ids", "rejected_ids"),
}

StoredRow = dict[str, Any]


class PairDataset(TableDataset):
    """An example has the `ID_KEYS` of its form. An unpaired one also has `label`, and texts may have a `margin`."""

    def __init__(self, table: Table, form: Form, max_length: int) -> None:
        super().__init__(table)
        self.form = form
        self.max_length = max_length

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.table[index]
        parts = np.split(row["ids"].astype(np.int64), np.cumsum(row["sizes"][:-1]))
        example: dict[str, Any] = dict(zip(ID_KEYS[self.form], parts, strict=True))
        if self.form == "unpaired":
            example["label"] = bool(row["label"].item())
        if self.table.notes["has_margins"]:
            example["margin"] = row["margin"].view("<f8").item() if len(row["margin"]) else 0.0
        return example

    def part_lengths(self) -> dict[str, np.ndarray]:
        """For each of the `ID_KEYS`, its number of tokens in every example."""
        sizes = self.table.values("sizes").astype(np.int64).reshape(len(self), -1)
        return dict(zip(ID_KEYS[self.form], sizes.T, strict=True))

    def count_desirable(self) -> int:
        """The number of desirable examples in an unpaired dataset."""
        labels = self.table.value_chunks("label")
        return self.table.remembered("desirable", lambda: sum(int(chunk.sum()) for chunk in labels))


def table_columns(vocabulary_size: int, max_length: int) -> dict[str, str]:
    sizes = compact_dtype(max_length + 1)
    return {"ids": compact_dtype(vocabulary_size), "sizes": sizes, "label": "<u1", "margin": "<i8", SAME_ROW: "<u1"}


def stored_row(
    *parts: list[int], label: bool | None = None, margin: float | None = None, is_second_half: bool = False
) -> StoredRow:
    """`parts` are in the order of `ID_KEYS`. A table holds integers, so a margin is kept as its bits."""
    return {
        "ids": list(itertools.chain(*parts)),
        "sizes": list(map(len, parts)),
        "label": [] if label is None else [label],
        "margin": [] if margin is None else np.array([margin], "<f8").view("<i8"),
        SAME_ROW: [True] if is_second_half else [],
    }
