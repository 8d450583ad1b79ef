"""URLs among the names of data, and keeping their credentials out of logs and records."""

import re
import shlex
from collections.abc import Iterable

HIDDEN = "***"

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/\s\"]*(?=@)")
# Signed URLs carry their secret in the query, under a different name for each provider.
_QUERY = re.compile(r"(https?://[^\s\"?]*\?)[^\s\"]+", re.IGNORECASE)
# A URL, or a JSON object that may hold some. Any other word, such as a chat template, must stay as it is.
_WORD_WITH_URLS = re.compile(rf'(--[\w-]+=)?({_URL.pattern}|\{{\s*")', re.IGNORECASE)


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def without_credentials(text: str) -> str:
    """The text with the user, password and query of each URL in it hidden."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, text))


def has_hidden_credentials(url: str) -> bool:
    return f"://{HIDDEN}@" in url or url.endswith(f"?{HIDDEN}")


def shown_command(words: Iterable[str]) -> str:
    """A command as a shell takes it, without the credentials in its URLs."""
    shown, flag = [], ""
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else flag
        shown.append(shown_word(word, flag))
    return shlex.join(shown)


def shown_word(word: str, flag: str) -> str:
    """A value of this flag, without the credentials in its URLs."""
    return without_credentials(word) if _WORD_WITH_URLS.match(word) and not flag.endswith("kwargs") else word
