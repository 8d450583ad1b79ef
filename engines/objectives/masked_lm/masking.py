"""Chooses an example's tokens to predict, and corrupts them, as a pure function of a key.

A resumed run must draw the same masks, so the algorithm must never change.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from engines.system.seeds import derive


class Masked(NamedTuple):
    input_ids: np.ndarray
    """As the model sees them."""
    positions: np.ndarray
    """Of the tokens to predict, ascending. Some of them are not replaced."""
    labels: np.ndarray
    """The original tokens at those positions."""


class WordPieces(NamedTuple):
    """For each token of the vocabulary: whether it can go on with a word, and whether a word can go on after it."""

    joins_previous: np.ndarray
    joins_next: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class Masking:
    mask_id: int
    is_ordinary: np.ndarray
    """For each token of the vocabulary. The others are special: they are neither predicted nor put in at random."""
    probability: float = 0.15
    mask_share: float = 0.8
    random_share: float = 0.1
    word_pieces: WordPieces | None = None
    """With these, a word's tokens are chosen and treated together."""

    def for_training(self, ids: Any, seed: int, epoch: int, example: int) -> Masked:
        return self._apply(np.array(ids, np.int64), derive(seed, "masks", epoch, example))

    def for_evaluation(self, ids: Any) -> Masked:
        """The masks depend only on the tokens, so runs with any seed, and any order of files, can be compared."""
        ids = np.array(ids, "<i8")
        return self._apply(ids, xxhash.xxh3_64_intdigest(ids.tobytes()))

    def identity(self) -> dict[str, Any]:
        """By the names of the job's flags."""
        return {
            "mlm_probability": self.probability,
            "mask_replace_prob": self.mask_share,
            "random_replace_prob": self.random_share,
            "whole_word_mask": self.word_pieces is not None,
        }

    def _apply(self, ids: np.ndarray, key: int) -> Masked:
        """Like BERT, choose a fixed share of the words and at least one, where transformers tosses a coin for each."""
        # numpy promises the same stream in all its releases only for a generator's raw bits.
        bits = np.random.PCG64(key)

        def uniform(count: int) -> np.ndarray:
            return (bits.random_raw(count) >> np.uint64(11)) / 2**53

        candidates = np.flatnonzero(self.is_ordinary[ids])
        words = np.cumsum(self._starts_word(ids)[candidates]) - 1
        word_count = int(words[-1]) + 1 if len(words) else 0
        # Rounded at random, so that the share is right for short texts too.
        wanted = max(int(self.probability * word_count + uniform(1)[0]), 1)
        is_chosen = np.zeros(word_count, bool)
        is_chosen[np.argsort(uniform(word_count), kind="stable")[:wanted]] = True
        positions, treatment = candidates[is_chosen[words]], uniform(word_count)[words[is_chosen[words]]]
        labels = ids[positions]
        random_ids = self._ordinary_ids[(uniform(len(positions)) * len(self._ordinary_ids)).astype(np.int64)]
        cases = [treatment < self.mask_share, treatment < self.mask_share + self.random_share]
        ids[positions] = np.select(cases, [self.mask_id, random_ids], labels)
        return Masked(ids, positions, labels)

    def _starts_word(self, ids: np.ndarray) -> np.ndarray:
        starts = np.ones(len(ids), bool)
        if (pieces := self.word_pieces) is not None:
            starts[1:] = ~(self.is_ordinary[ids[:-1]] & pieces.joins_next[ids[:-1]] & pieces.joins_previous[ids[1:]])
        return starts

    @functools.cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_ordinary)
