"""Token ids shown as text, with the trained ones marked."""

import os
import sys
from typing import Any

from engines.system.terminal import printable

_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
_TOKENS_AT_EACH_END = 150


def shown_tokens(ids: list[int], tokenizer: Any, *, is_trained: bool) -> str:
    """A span of tokens. A trained one is in double brackets, and green on a terminal."""
    text = _abridged(ids, tokenizer)
    return highlighted(text) if is_trained else printable(text)


def highlighted(text: str) -> str:
    text = printable(text)
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"{_GREEN}[[{text}]]{_PLAIN}" if is_coloured else f"[[{text}]]"


def _abridged(ids: list[int], tokenizer: Any) -> str:
    """Decode a span of tokens. Mistakes show at the ends of a span, so the middle of a long one is left out."""
    if len(ids) <= 3 * _TOKENS_AT_EACH_END:
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    head, tail = (_abridged(end, tokenizer) for end in (ids[:_TOKENS_AT_EACH_END], ids[-_TOKENS_AT_EACH_END:]))
    return f"{head} ... ({len(ids) - 2 * _TOKENS_AT_EACH_END:,} more tokens) ... {tail}"
