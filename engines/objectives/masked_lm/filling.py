"""A masked language model's likeliest tokens for the masks in a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from engines.data.batch import Batch
from engines.objectives.base import LossOutput
from engines.objectives.tokens.collator import COUNTS, TokenCollator, integers
from engines.objectives.tokens.objective import TokenObjective


@dataclass(frozen=True, kw_only=True)
class _MaskFinder(TokenCollator):
    mask_id: int

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        chosen = [(integers(example["input_ids"]) == self.mask_id).nonzero()[:, 0] for example in examples]
        return self.batch(examples, numbers, labels=torch.zeros(0), targets=0, chosen=chosen)


class FillMask(TokenObjective):
    """An example's predictions have the shape (masks, `top_k`, 2): each candidate's id, and its probability."""

    chooses_tokens = True

    def __init__(self, mask_id: int, top_k: int, vocabulary: int) -> None:
        """`vocabulary` is the tokenizer's size. A model may have spare outputs beyond it."""
        super().__init__()
        self._mask_id, self._top_k, self._vocabulary = mask_id, top_k, vocabulary

    def collator(self, model: Any) -> TokenCollator:
        return _MaskFinder(mask_id=self._mask_id)

    def compute_loss(self, model: nn.Module, batch: Batch) -> LossOutput:
        probabilities = self.logits(model, batch).float().softmax(dim=1)
        best, ids = probabilities[:, : self._vocabulary].topk(self._top_k)
        candidates = torch.stack([ids.float(), best], dim=2)
        return LossOutput(best.new_zeros(()), 0, candidates, prediction_counts=batch.extras[COUNTS])

    def metric_names(self) -> list[str]:
        return []
