"""The base of the collators whose objectives read outputs for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.data.batch import Batch, Collator
from engines.errors import UsageError
from engines.objectives.base import refuse_unknown_tokens
from engines.objectives.tokens.rows import RowFormat

POSITIONS = "positions"
"""In a batch's `extras`: where the chosen tokens are in the flattened inputs."""
COUNTS = "counts"
"""In a batch's `extras`: the number of each text's chosen tokens, as a tuple on the host."""


@dataclass(frozen=True, kw_only=True)
class TokenCollator(Collator):
    """Examples are dicts with unpadded `input_ids`, and perhaps `token_type_ids`. A subclass adds their targets.

    `TokenObjective.prepare` sets these fields.
    """

    rows: RowFormat = field(default_factory=RowFormat)
    takes_token_types: bool = False
    vocabulary: int | None = None
    packed: bool = False
    longest_shared: int | None = None

    def length(self, example: Any) -> int:
        return len(example["input_ids"])

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        raise UsageError("these examples cannot have a collate_fn or a data_collator. Pass the dataset itself.")

    def batch(
        self,
        texts: Sequence[Mapping[str, Any]],
        numbers: Sequence[int],
        *,
        labels: Tensor,
        targets: float,
        chosen: Sequence[Any] | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Batch:
        """For `collate`. `chosen` has the ascending indices of each text's tokens that get logits; by default, all."""
        columns = {"input_ids": [integers(text["input_ids"]) for text in texts]}
        for ids, number in zip(columns["input_ids"], numbers, strict=True):
            if not len(ids):
                raise UsageError(f"example {number} has no tokens.")
            refuse_unknown_tokens(ids, self.vocabulary, number)
        if self.takes_token_types and "token_type_ids" in texts[0]:
            columns["token_type_ids"] = [integers(text["token_type_ids"]) for text in texts]
        inputs, positions = self.rows.model_inputs(columns, None if chosen is None else list(map(integers, chosen)))
        counts = tuple(map(len, columns["input_ids"] if chosen is None else chosen))
        tokens = sum(map(len, columns["input_ids"]))
        return Batch(inputs, labels, targets, tokens, {POSITIONS: positions, COUNTS: counts, **(extras or {})})


def integers(values: Any) -> Tensor:
    """Return a list, a tensor or an array as int64. The cache's arrays are narrower, and cannot be written to."""
    return values.long() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.int64))
