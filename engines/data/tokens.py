"""The positions of a batch's non-padding tokens, whether the batch is packed or padded."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.data.batch import EXAMPLE_LENGTHS, Batch
from engines.errors import UsageError


@dataclass(frozen=True)
class TokenPositions:
    """`lengths` has each example's tokens. `indices` locates them in the flattened `shape`; None if none is padding."""

    shape: torch.Size
    lengths: list[int]
    indices: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch) -> "TokenPositions":
        """Find the positions in a batch that is still on the host."""
        inputs = batch.inputs.get("packed_row", batch.inputs) if isinstance(batch.inputs, Mapping) else {}
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            raise UsageError("a model that is partitioned into stages needs examples that are dicts with `input_ids`.")
        lengths = batch.extras.get(EXAMPLE_LENGTHS)
        if "documents" in inputs:
            return cls(ids.shape, lengths or list(inputs["documents"].lengths))
        if mask is None or mask.shape != ids.shape:
            return cls(ids.shape, [ids.shape[1]] * len(ids))
        return cls(ids.shape, lengths or mask.count_nonzero(dim=1).tolist(), mask.flatten().nonzero()[:, 0])

    def rows_of(self, hidden: Tensor) -> Tensor:
        """Return the hidden states with one row for each non-padding token."""
        rows = hidden.flatten(0, 1)
        return rows if self.indices is None else rows.index_select(0, self.indices.to(rows.device))

    def hidden_of(self, rows: Tensor) -> Tensor:
        """The inverse of `rows_of`, with zeros for the padding."""
        if self.indices is not None:
            rows = rows.new_zeros(self.shape.numel(), rows.shape[1]).index_copy(0, self.indices.to(rows.device), rows)
        return rows.view(*self.shape, -1)
