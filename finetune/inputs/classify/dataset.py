"""Tokenised examples as they are stored in the cache, and as a model is given them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.inputs.cache.table import Chunk, Lengths, Table, compact_dtype
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.labels.label_space import LabelSpace, Target
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS


@dataclass(frozen=True)
class TextEncoder:
    """Turns a batch of texts and targets into a chunk of a table. It runs in the worker processes."""

    tokenizer: Any
    max_length: int | None

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        types = {"token_type_ids": "<u1"} if "token_type_ids" in self.tokenizer.model_input_names else {}
        return {"input_ids": compact_dtype(max(self.tokenizer.get_vocab().values()) + 1), **types, "labels": "<i8"}

    def encode(self, batch: Sequence[tuple[list[str], Target]]) -> tuple[Chunk, list[int]]:
        """The chunk, and each row's length before it was truncated."""
        rows, lengths = self.tokens([text for text, _ in batch])
        for row, (_, target) in zip(rows, batch, strict=True):
            row["labels"] = _stored(target)
        return Chunk.of(rows, self.columns), lengths

    def tokens(self, texts: Sequence[list[str]]) -> tuple[list[dict[str, Any]], list[int]]:
        """Each text or pair as a model's inputs, and its length before it was truncated.

        Of an enormous text, only the end that is kept is tokenised, and its length is estimated from that.
        """
        ends = [[self._kept_end(side, MAX_TOKENISED_CHARACTERS // len(text)) for side in text] for text in texts]
        rows, lengths = [], []
        for batch in batched_by_size(ends, len(ends), characters_in, MAX_TOKENISED_CHARACTERS):
            more_rows, more_lengths = self._truncated(batch)
            rows += more_rows
            lengths += more_lengths
        for index, (text, end) in enumerate(zip(texts, ends, strict=True)):
            if characters_in(end) < characters_in(text):
                lengths[index] = math.ceil(lengths[index] * characters_in(text) / characters_in(end))
        return rows, lengths

    def _kept_end(self, text: str, characters: int) -> str:
        return text[-characters:] if self.tokenizer.truncation_side == "left" else text[:characters]

    def _truncated(self, texts: Sequence[list[str]]) -> tuple[list[dict[str, Any]], list[int]]:
        rows = self._tokenised(texts, truncation=False)
        lengths = [len(row["input_ids"]) for row in rows]
        # The tokenizer knows which side of a pair to shorten, and where its special tokens go.
        if too_long := [index for index, length in enumerate(lengths) if length > (self.max_length or length)]:
            truncated = self._tokenised(
                [texts[index] for index in too_long], truncation=True, max_length=self.max_length
            )
            for index, row in zip(too_long, truncated, strict=True):
                rows[index] = row
        return rows, lengths

    def _tokenised(self, texts: Sequence[list[str]], **limits: Any) -> list[dict[str, Any]]:
        sides = [list(side) for side in zip(*texts, strict=True)]
        encoded = self.tokenizer(*sides, return_attention_mask=False, verbose=False, **limits)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]


def characters_in(text: Sequence[str] | None) -> int:
    """The number of characters in a text or a pair."""
    return sum(map(len, text or ()))


def _stored(target: Target) -> Any:
    """A table holds integers, so a value is kept as its bits."""
    return np.array([target], "<f8").view("<i8") if isinstance(target, float) else np.atleast_1d(target)


@dataclass(frozen=True)
class ClassifyDataset:
    """A map-style dataset on a cached table.

    An example has `input_ids`, `token_type_ids` if the tokenizer makes them, and `labels`: a class's number, a value,
    or a 0.0 or 1.0 for each class.
    """

    table: Table
    label_space: LabelSpace

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        cells = self.table[index]
        stored = cells.pop("labels")
        return {**{name: cell.tolist() for name, cell in cells.items()}, "labels": self._labels(stored)}

    @property
    def lengths(self) -> Lengths:
        return self.table.lengths("input_ids")

    @property
    def total_tokens(self) -> int:
        return self.table.total_length("input_ids")

    @property
    def fingerprint(self) -> str:
        return self.table.fingerprint

    @property
    def class_counts(self) -> dict[str, int]:
        """The examples of each class, in the model's order; empty for regression."""
        counts = self.table.notes["class_counts"]
        if counts and len(self.table) < len(self.table.unselected()):
            chunks = (np.bincount(labels, minlength=len(counts)) for labels in self.table.value_chunks("labels"))
            counts = self.table.remembered("class_counts", lambda: sum(chunks, np.zeros(len(counts), int)).tolist())
        return dict(zip(self.label_space.names, counts, strict=True))

    @property
    def truncated(self) -> int:
        """How many examples were truncated to the length limit."""
        return self.table.notes["truncated"]

    @property
    def longest(self) -> int:
        """The most tokens in an example before any was truncated."""
        return self.table.notes["longest"]

    def _labels(self, stored: np.ndarray) -> int | float | list[float]:
        match self.label_space.problem_type:
            case "regression":
                return stored.view("<f8").item()
            case "single_label_classification":
                return stored.item()
            case "multi_label_classification":
                hot = np.zeros(len(self.label_space.names))
                hot[stored] = 1
                return hot.tolist()
