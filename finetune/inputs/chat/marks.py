"""Finding where a template put each message, without searching for the message's text.

The chat is rendered twice: as it is, and with a numbered mark after each message's text. If taking the marks out of
the second text gives the first, the marks changed nothing, and their positions hold for the real text. A mark that
is missing shows what the template dropped.
"""

import re
from typing import Literal

from finetune.inputs.chat.records import Message
from finetune.inputs.chat.spellings import REASONING_KEYS

MarkedPart = Literal["text", "calls", "reasoning"]
Positions = dict[tuple[int, str], int]
"""For a message's index and a part of it, the position of that part's mark."""

# Letters and digits pass unchanged through trimming, JSON and escaping.
_MARK = re.compile(r"zqxj(\d+)(text|calls|reasoning)jxqz")


def mark(index: int, part: MarkedPart) -> str:
    return f"zqxj{index}{part}jxqz"


def marked(message: Message, index: int, *, reasoning: bool = False) -> Message:
    """The message with a mark after its text, in the name of its last tool call, and if asked after its `reasoning`."""
    message = dict(message)
    if reasoning:
        for key in REASONING_KEYS:
            if isinstance(message.get(key), str) and message[key].strip():
                message[key] = _before_trailing_space(message[key], mark(index, "reasoning"))
    # Templates test whether an assistant or system turn is empty, so an empty one must stay so.
    if message["content"].strip() or message["role"] in ("user", "tool"):
        message["content"] = _before_trailing_space(message["content"], mark(index, "text"))
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"]
        last = calls[-1] | {"function": function | {"name": function["name"] + mark(index, "calls")}}
        message["tool_calls"] = [*calls[:-1], last]
    return message


def unmarked(text: str) -> tuple[str, Positions]:
    """The text without its marks, and where in that text each first stood."""
    pieces = _MARK.split(text)
    positions: Positions = {}
    position = 0
    for before, index, part in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        position += len(before)
        positions.setdefault((int(index), part), position)
    return "".join(pieces[::3]), positions


def filled(outline: str, messages: list[Message]) -> str:
    """A rendering of marks alone, with each message's text put in before its mark."""
    return _MARK.sub(lambda found: messages[int(found[1])]["content"] + found[0], outline)


def start_of(positions: Positions, index: int) -> int | None:
    """The first mark in a message's text or tool calls; None if it has none."""
    return min((positions[index, part] for part in ("text", "calls") if (index, part) in positions), default=None)


def end_of(positions: Positions, index: int) -> int | None:
    """The last mark in a message's text or tool calls; None if it has none."""
    text, calls = positions.get((index, "text")), positions.get((index, "calls"))
    return text if calls is None else max(calls, text or 0)


def _before_trailing_space(text: str, insert: str) -> str:
    """Templates that trim must still find the space at the end."""
    body = text.rstrip()
    return body + insert + text[len(body) :]
