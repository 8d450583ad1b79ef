"""A row's content, independent of its column names and its file's format."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]
"""From a start up to an end, exclusive, in characters or in tokens."""


class BadRow(Exception):
    """A row cannot be used. The message names the field and the cause; the catcher adds the place."""


class WrongShape(BadRow):
    """A row shows that its whole file was taken for the wrong shape, so skipping it would not help."""


@dataclass(frozen=True)
class Document:
    """Plain text, all of it trained. A long one comes in pieces, each with a little of the text on either side."""

    text: str
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Completion:
    """Text that is trained, after text that is not, with no template around them."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Formatted:
    """Text to which nothing is added, and the spans of it that are only context."""

    text: str
    masked: list[Span]


@dataclass(frozen=True)
class Chat:
    """Messages in the form that chat templates take. `trained` holds the indices of the assistant turns to train."""

    messages: list[Message]
    trained: list[int]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    masked: Mapping[int, Mapping[str, list[Span]]] = field(default_factory=dict)
    """For a turn that is trained in part: its texts, by their keys, and the spans of them that are only context."""
    is_pair: bool = False
    """Whether the row gave a prompt and its completion, and not one list of messages."""


@dataclass(frozen=True)
class Pretokenised:
    """Token ids, and the spans of them that are trained."""

    ids: list[int]
    trained: list[Span]


Record = Document | Completion | Formatted | Chat | Pretokenised


def size_of(record: Record | BadRow) -> int:
    """About how many characters or tokens a record holds."""
    match record:
        case Chat(messages, _, tools):
            return sum(len(str(value)) for message in messages for value in message.values()) + len(str(tools))
        case Completion(prompt, completion):
            return len(prompt) + len(completion)
        case Document(text) | Formatted(text):
            return len(text)
        case Pretokenised(ids):
            return len(ids)
    return 0


def spans_of(flags: Iterable[object]) -> list[Span]:
    """The runs of true values."""
    spans, start = [], 0
    for is_set, run in itertools.groupby(flags, bool):
        end = start + len(list(run))
        if is_set:
            spans.append((start, end))
        start = end
    return spans


def without(spans: Iterable[Span], holes: Sequence[Span]) -> list[Span]:
    """What is left of the spans outside the holes. Both are in order."""
    left, index = [], 0
    for start, end in spans:
        while index < len(holes) and holes[index][0] < end:
            first, last = holes[index]
            if start < first < last:
                left.append((start, first))
            if first < last:
                start = max(start, last)
            if last > end:
                break
            index += 1
        if start < end:
            left.append((start, end))
    return left


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of two sequences' common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
