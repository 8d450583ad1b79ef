"""Finding each word's pieces among a text's tokens, and dividing the words among the text's windows.

Words that come as a list are joined with spaces and tokenised as a text. So a model is trained on the tokens that it
will be given later, whatever its tokenizer does with the space before a word.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import regex

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.values import shown
from finetune.inputs.options import max_length_or_default
from finetune.inputs.tokenising.windows import Framed, NoTokens, check_gives_offsets, framed, overlapping_windows

DEFAULT_MAX_LENGTH = 512

# Scripts that put no spaces between words. There, each token is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[\w--[{_UNSPACED}_]]+|\S\p{{M}}*", regex.VERSION1)


class Words(NamedTuple):
    """A tokenised text. Each word has a row in `characters` and one in `pieces`: a start, and an exclusive end."""

    text: str
    tokens: Framed
    characters: np.ndarray
    pieces: np.ndarray
    has_unknown: bool = False
    """Whether a word had to be replaced, since it gave no token."""


class WordWindow(NamedTuple):
    """`words` are those that this window alone tags, and `pieces` says where they are in its `input_ids`."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray
    words: slice
    pieces: np.ndarray


@dataclass(frozen=True)
class WordEncoder:
    tokenizer: Any
    max_length: int
    stride: int

    @classmethod
    def of(cls, tokenizer: Any, max_length: int | None, stride: int | None, model_limit: int | None) -> "WordEncoder":
        check_gives_offsets(tokenizer)
        max_length = max_length_or_default(max_length, DEFAULT_MAX_LENGTH, model_limit)
        special = tokenizer.num_special_tokens_to_add()
        if max_length <= special:
            raise UsageError(f"--max_length {max_length} leaves no room for text. It must be at least {special + 1}.")
        stride = min(max_length // 4, max_length - special - 1) if stride is None else stride
        if stride >= max_length - special:
            raise UsageError(
                f"--doc_stride {stride} must be less than the {max_length - special} tokens of text in a window. "
                "Lower it, or raise --max_length."
            )
        return cls(tokenizer, max_length, stride)

    def from_list(self, words: Sequence[str]) -> Words:
        """Every word gets a token. A tokenizer drops some, such as a lone variation selector or a space."""
        unknown = self.tokenizer.unk_token or "?"
        given = [word if word.strip() else unknown for word in words]
        tokens, pieces, has_own = self._aligned(*_joined(given))
        if not has_own.all():
            given = [word if is_kept else unknown for word, is_kept in zip(given, has_own, strict=True)]
            tokens, pieces, has_own = self._aligned(*_joined(given))
        if tokens is None or not has_own.all():
            raise BadRow(f"the tokenizer gives the word {shown(words[int(has_own.argmin())])} no token of its own.")
        text, characters = _joined(words)
        return Words(text, tokens, characters, pieces, has_unknown=given != list(words))

    def from_text(self, text: str) -> Words | None:
        """A word is a run of letters and digits, or any other character. Words that share a token count as one."""
        characters = np.array([found.span() for found in _WORD.finditer(text)], np.int64).reshape(-1, 2)
        tokens, pieces, has_own = self._aligned(text, characters)
        if tokens is None or not has_own.any():
            return None
        firsts = np.flatnonzero(has_own)
        # What the tokenizer drops does not extend the word before it.
        ends = np.column_stack([characters[:, 1], pieces[:, 1]]) * (pieces[:, 1:] > pieces[:, :1])
        last_character, last_piece = np.maximum.reduceat(ends, firsts).T
        characters = np.column_stack([characters[firsts, 0], last_character])
        return Words(text, tokens, characters, np.column_stack([pieces[firsts, 0], last_piece]))

    def windows(self, words: Words) -> Iterator[WordWindow]:
        """A word belongs to the window in which its first piece has the most context."""
        tokens = words.tokens
        for start, stop, own in overlapping_windows(
            len(tokens.ids), self.max_length - tokens.frame_length, self.stride
        ):
            first, last = words.pieces[:, 0].searchsorted(np.array(own)).tolist()
            if first < last:
                pieces = words.pieces[first:last].clip(max=stop) - start + len(tokens.before)
                inputs = tokens.input_ids(start, stop), tokens.token_type_ids(start, stop)
                yield WordWindow(*inputs, slice(first, last), pieces)

    def _aligned(self, text: str, characters: np.ndarray) -> tuple[Framed | None, np.ndarray, np.ndarray]:
        """Return the tokens, each word's pieces, and whether the first of those is its own."""
        try:
            tokens = framed(self.tokenizer, text)
        except NoTokens:
            return None, characters, np.zeros(len(characters), bool)
        (starts, ends), (token_starts, token_ends) = characters.T, tokens.offsets.T
        firsts: np.ndarray = token_ends.searchsorted(starts, "right")
        stops: np.ndarray = token_starts.searchsorted(ends)
        is_shared = np.append(False, firsts[1:] < np.maximum.accumulate(stops)[:-1])
        has_own = (firsts < stops) & (starts < ends) & ~is_shared
        # The space before a rare word may be a token of its own, which tokenizers count as that word's first piece.
        follows_space = np.array([text[start - 1 : start] in ("", " ") for start in starts.tolist()])
        is_space = has_own & follows_space & (firsts > 0) & (token_starts[firsts - 1] >= starts - 1)
        firsts = firsts - is_space
        return tokens, np.column_stack([firsts, stops]), has_own


def _joined(words: Sequence[str]) -> tuple[str, np.ndarray]:
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    ends = np.cumsum(lengths + 1) - 1
    return " ".join(words), np.column_stack([ends - lengths, ends])
