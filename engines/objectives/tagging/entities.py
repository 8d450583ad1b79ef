"""From tags to entities, and entity-level metrics.

The rules are conlleval's, which are seqeval's default: an entity may begin with any tag but O, so IOB1, IOB2, IOE and
IOBES all read correctly without being told apart. BILOU's L and U, and BMES's M, stand for E, S and I.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

OUTSIDE = "O"
PREFIXED = re.compile(r"([BIESLUM])-(.+)", re.S)
SCORES = ("precision", "recall", "f1")

_PREFIXES = "BIESLUM"
_UNTYPED = "entity"


class Entities(NamedTuple):
    """For each entity: its first word, the word after its last, and the number of its type."""

    starts: np.ndarray
    stops: np.ndarray
    types: np.ndarray


class Scheme:
    """What each of `tags` says about entities. `types` are in the order in which the tags name them.

    Tags with no prefix join into runs if there is an O. If not, as with parts of speech, each word stands alone.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        parts = [_prefix_and_type(tag, tags) for tag in tags]
        self.types = list(dict.fromkeys(kind for prefix, kind in parts if prefix != OUTSIDE))
        numbers = {kind: number for number, kind in enumerate(self.types)}
        self._types = np.array([-1 if prefix == OUTSIDE else numbers[kind] for prefix, kind in parts])
        self._may_go_on = np.array([prefix in "BIM" for prefix, _ in parts])
        self._may_follow = np.array([prefix in "IMEL" for prefix, _ in parts])

    def entities(self, tags: np.ndarray, starts_text: np.ndarray | None = None) -> Entities:
        """`tags` has each word's tag by number. With several texts, `starts_text` marks the first word of each."""
        types = self._types[tags]
        is_joined = np.zeros(len(tags) + 1, bool)
        is_joined[1:-1] = self._may_go_on[tags[:-1]] & self._may_follow[tags[1:]] & (types[:-1] == types[1:])
        if starts_text is not None:
            is_joined[:-1] &= ~starts_text
        starts, lasts = (np.flatnonzero((types >= 0) & ~joined) for joined in (is_joined[:-1], is_joined[1:]))
        return Entities(starts, lasts + 1, types[starts])

    def metrics(self, truth: np.ndarray, predicted: np.ndarray, starts_text: np.ndarray) -> dict[str, Any]:
        """An entity is found if its type and both of its ends are right. `accuracy` is that of the words' tags."""
        true, guessed = self.entities(truth, starts_text), self.entities(predicted, starts_text)
        _, own, other = np.intersect1d(true.starts, guessed.starts, assume_unique=True, return_indices=True)
        is_found = (true.stops[own] == guessed.stops[other]) & (true.types[own] == guessed.types[other])
        groups = true.types[own][is_found], guessed.types, true.types
        counts = np.stack([np.bincount(types, minlength=len(self.types)) for types in groups], axis=1)
        per_type = {
            kind: _scores(*row) | {"support": row[2]}
            for kind, row in zip(self.types, counts.tolist(), strict=True)
            if any(row)
        }
        accuracy = float(np.mean(truth == predicted))
        return _scores(*counts.sum(axis=0).tolist()) | {"accuracy": accuracy, "per_class": per_type}


def _prefix_and_type(tag: str, tags: Sequence[str]) -> tuple[str, str]:
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := PREFIXED.fullmatch(tag):
        return found[1], found[2]
    if set(tags) <= {*_PREFIXES, OUTSIDE}:
        return tag, _UNTYPED
    return "I" if OUTSIDE in tags else "S", tag


def _scores(found: int, predicted: int, true: int) -> dict[str, float]:
    ratios = (found, predicted), (found, true), (2 * found, predicted + true)
    return {name: part / whole if whole else 0.0 for name, (part, whole) in zip(SCORES, ratios, strict=True)}
