"""What a row means, once its columns' names and its file's habits are gone."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]
"""From a start up to an end, exclusive, in characters or in tokens."""


class BadRow(Exception):
    """A row cannot be used. The message names the field and the cause; whoever catches it knows the place."""


@dataclass(frozen=True)
class Document:
    """Plain text, all of it trained. A long file comes in pieces, each with a little of the text on either side."""

    text: str
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Completion:
    """Text that is trained, after text that is not, with no template around them."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    """Messages in the form that chat templates take. `trained` holds the indices of the answers to learn."""

    messages: list[Message]
    trained: list[int]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Tokens:
    """Token ids, and the spans of them that are trained."""

    ids: list[int]
    trained: list[Span]


Record = Document | Completion | Chat | Tokens


def spans_of(flags: Iterable[object]) -> list[Span]:
    """The runs of true values."""
    spans, start = [], 0
    for is_set, run in itertools.groupby(flags, bool):
        end = start + len(list(run))
        if is_set:
            spans.append((start, end))
        start = end
    return spans


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences begin with in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
