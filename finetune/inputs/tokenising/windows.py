"""Covering a text that is longer than the model's input with overlapping windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow, Span
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.inputs.tokenising.texts import check_characters


class NoTokens(BadRow):
    """The text is empty, or the tokenizer drops all of it."""


class Window(NamedTuple):
    """The tokens from `start` up to `stop`. Each token of a text is in the `own` part of exactly one window."""

    start: int
    stop: int
    own: Span
    """The tokens that have more context here than in a neighbour: an overlap is divided at its middle."""


def overlapping_windows(length: int, size: int, overlap: int) -> list[Window]:
    """Windows of at most `size` that share `overlap` tokens with the next, as a tokenizer's `stride` makes them."""
    assert 0 <= overlap < size
    starts = range(0, max(length - overlap, 1), size - overlap)
    bounds = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [Window(start, min(start + size, length), (bounds[n], bounds[n + 1])) for n, start in enumerate(starts)]


class Framed(NamedTuple):
    """A tokenised text, and what stands around each window of it: special tokens, and any other text of a pair."""

    ids: np.ndarray
    """The text's tokens alone. `offsets` has the span of characters of each, and `words` the number of its word."""
    offsets: np.ndarray
    words: np.ndarray
    before: np.ndarray
    after: np.ndarray
    types: tuple[np.ndarray, int, np.ndarray]
    """The token types before the text, of the text, and after it."""

    @property
    def frame_length(self) -> int:
        return len(self.before) + len(self.after)

    def input_ids(self, start: int, stop: int) -> np.ndarray:
        """The model's input for a window. Token `n` of the text is at `len(before) + n - start`."""
        return np.concatenate([self.before, self.ids[start:stop], self.after])

    def token_type_ids(self, start: int, stop: int) -> np.ndarray:
        before, own, after = self.types
        return np.concatenate([before, np.full(stop - start, own), after])


def check_gives_offsets(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        raise UsageError(
            f"{type(tokenizer).__name__} does not say which characters each token stands for, which this job needs. "
            "Name a tokenizer that has a tokenizer.json with --tokenizer_name."
        )


def framed(tokenizer: Any, *texts: str | Sequence[str], windowed: int = 0) -> Framed:
    """Tokenise one text or a pair, each a string or a list of words. `windowed` is the one to cut into windows."""
    for text in texts:
        joined = text if isinstance(text, str) else " ".join(text)
        check_characters(joined)
        if len(joined) > MAX_TOKENISED_CHARACTERS:
            raise BadRow(f"a text may have {MAX_TOKENISED_CHARACTERS:,} characters, and this has more. Split it.")
    is_split = not isinstance(texts[0], str)
    # In a batch, since the tokenizer takes a lone empty second text for none.
    batch = tokenizer(*([text] for text in texts), is_split_into_words=is_split, verbose=False)
    (encoding,) = batch.encodings
    sequences = encoding.sequence_ids
    if windowed not in sequences:
        raise NoTokens("the text gives no token.")
    start = sequences.index(windowed)
    stop = start + sequences.count(windowed)
    ids, types = np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.int64)
    offsets, words = np.array(encoding.offsets[start:stop]), np.array(encoding.word_ids[start:stop])
    frame_types = types[:start], int(types[start]), types[stop:]
    return Framed(ids[start:stop], offsets, words, ids[:start], ids[stop:], frame_types)
