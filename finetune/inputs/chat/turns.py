"""Rendering a chat, and finding the characters that the model itself would have to produce."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from finetune.inputs.chat.delimiters import learn_delimiters
from finetune.inputs.chat.marks import Positions, end_of, filled, mark, marked, start_of, unmarked
from finetune.inputs.chat.masks import find_masked
from finetune.inputs.chat.records import BadRow, Chat, Message, Span, without
from finetune.inputs.chat.report import Findings, RowNotice, Unread, unread
from finetune.inputs.chat.spellings import REASONING_KEYS, is_empty, meaning_of
from finetune.inputs.chat.template import Template
from finetune.inputs.chat.tools import with_quoted_arguments

_DROPPED = {"system": RowNotice.DROPPED_SYSTEM, "user": RowNotice.DROPPED_USER, "tool": RowNotice.DROPPED_RESULTS}
# A generation prompt is rendered from all the messages before it, unless this many can be left out.
_MIN_MESSAGES_LEFT_OUT = 8


@dataclass(frozen=True)
class Rendered:
    text: str
    trained: list[Span]
    masked: list[Span]
    """The spans of assistant turns that the row masks. They are already excluded from `trained`."""
    findings: Findings


@dataclass(frozen=True)
class _Located:
    """A chat's text, messages with marks that leave it as it is, and where the marks fall in it."""

    chat: Chat
    text: str
    with_marks: list[Message]
    positions: Positions

    @functools.cached_property
    def first_assistant_turn(self) -> int:
        return next(index for index in range(len(self.with_marks)) if self.role(index) == "assistant")

    def role(self, index: int) -> str | None:
        return self.with_marks[index]["role"] if 0 <= index < len(self.with_marks) else None

    def past_results(self, index: int, step: int) -> int:
        """The nearest message from `index` on, in the direction of `step`, that is not a tool's result."""
        while self.role(index) == "tool":
            index += step
        return index


class ChatRenderer:
    """A turn's span runs from where its generation prompt would end through the token that closes it.

    Both ends are found next to a mark, never by comparing from the start of the text, so it does no harm if the
    template rewrites earlier turns or moves the system prompt as the chat grows.
    """

    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._outline = functools.lru_cache(maxsize=256)(self._render_outline)
        self.delimiters = learn_delimiters(template, tokenizer)

    def render(self, chat: Chat) -> Rendered:
        if self.delimiters.quotes_arguments:
            chat = replace(chat, messages=[with_quoted_arguments(message) for message in chat.messages])
        located = self._locate(chat)
        findings = self._findings(located) | set(self._unread(located))
        spans: list[Span] = []
        masked: list[Span] = []
        for index in chat.trained:
            message = chat.messages[index]
            if "tool_calls" in message and (index, "calls") not in located.positions:
                # What is left of this turn would teach the model to say nothing where it should call a tool.
                continue
            if end_of(located.positions, index) is not None:
                turn = self._spans(located, index)
                spans += turn
                masked += self._masked(located, index, turn[0][0])
            elif message["content"].strip():
                raise self._template_error(f"leaves out message {index + 1}")
            else:
                findings.add(RowNotice.EMPTY_COMPLETION)
        self._check_results(located, spans)
        masked.sort()
        return Rendered(located.text, without(spans, masked) if masked else spans, masked, findings)

    def _locate(self, chat: Chat) -> _Located:
        text = self._render(chat.messages, chat)
        with_marks = [
            marked(message, index, reasoning=any(key != "content" for key in chat.masked.get(index, ())))
            for index, message in enumerate(chat.messages)
        ]
        if not chat.tools and all(map(_is_plain, chat.messages)):
            # Most chats differ only in their text. Filling in an outline, where that gives the text, halves the work.
            outline = self._outline(tuple(message["role"] for message in chat.messages))
            restored, positions = unmarked(filled(outline, chat.messages))
            if restored == text:
                return _Located(chat, text, with_marks, positions)
        # Some templates take switches such as "/no_think" out of the system prompt, and trim what is left.
        bare_system = [m if m["role"] == "system" else copy for m, copy in zip(chat.messages, with_marks, strict=True)]
        for attempt in (with_marks, bare_system):
            restored, positions = unmarked(self._render(attempt, chat))
            if restored == text:
                return _Located(chat, text, attempt, positions)
        raise self._template_error("rewrites the messages' text")

    def _render_outline(self, roles: tuple[str, ...]) -> str:
        marks = [{"role": role, "content": mark(index, "text")} for index, role in enumerate(roles)]
        return self._template.render(self._tokenizer, marks)

    def _spans(self, located: _Located, index: int) -> list[Span]:
        """One span, or two where the template puts tools' results between the turn's calls and its text."""
        text, positions, message = located.text, located.positions, located.chat.messages[index]
        start, end = self._start(located, index), end_of(positions, index) or 0
        if start > end:
            raise self._template_error(f"moves message {index + 1}")
        # A call's arguments come after its mark, where a closer among them would pass for the real one.
        if "tool_calls" in message and (found := self.delimiters.closers.search(str(message["tool_calls"]))):
            raise BadRow(f'the "tool_calls" of message {index + 1} hold {found[0]}, the token that ends a turn.')
        if not self._holds_results(located, index):
            limit = end_of(positions, index + 1) or 0
            return [(start, self._end(text, index, end, limit if limit > end else len(text)))]

        contents = [message["content"].rstrip(), message["content"].strip()]
        content_start = next((end - len(option) for option in contents if text.endswith(option, 0, end)), None)
        if content_start is None:
            raise self._template_error(f"rewrites the text of message {index + 1}")
        spans = []
        if "tool_calls" in message:
            spans.append((start, self._end(text, index, positions[index, "calls"], content_start)))
        # The next assistant turn may continue this text, with no token between them.
        limit = start_of(positions, located.past_results(index + 1, 1)) or len(text)
        closer = self.delimiters.closers.search(text, end, limit)
        return [*spans, (content_start, closer.end() if closer else end)]

    def _holds_results(self, located: _Located, index: int) -> bool:
        """Whether results stand before the text of the turn that asked for them, as in Gemma 4's template."""
        text_end = located.positions.get((index, "text"))
        if (
            text_end is None
            or located.role(index) != "assistant"
            or text_end < located.positions.get((index, "calls"), 0)
        ):
            return False
        if located.chat.messages[index].get("tool_responses") and self._template.reads("tool_responses"):
            return True
        return located.role(index + 1) == "tool" and located.positions.get((index + 1, "text"), text_end) < text_end

    def _start(self, located: _Located, index: int) -> int:
        text, positions, delimiters = located.text, located.positions, self.delimiters
        if index == 0:
            # A chat with no messages cannot be rendered, so there is no prompt to compare with.
            if delimiters.header and (found := text.find(delimiters.header)) >= 0:
                return found + len(delimiters.header)
            raise self._template_error("gives an opening assistant turn no header")

        previous = next((i for i in reversed(range(index)) if end_of(positions, i) is not None), -1)
        caller = located.past_results(previous, -1)
        follows_results = self._holds_results(located, caller)
        if follows_results:
            previous = caller
        anchor = end_of(positions, previous) or 0
        if follows_results and not delimiters.closers.search(text, anchor, start_of(positions, index) or anchor):
            return anchor
        # By far the commonest case, in which the opening that was learned beforehand saves a rendering.
        follows_user = previous == index - 1 and located.role(previous) == "user"
        if follows_user and not located.with_marks[previous]["content"][-1:].isspace():
            for opening in (delimiters.opening + delimiters.prefill, delimiters.opening):
                if text.startswith(opening, anchor):
                    return anchor + len(opening)

        for prompt, prompt_positions in map(unmarked, self._prompts(located, previous, index)):
            tail = prompt[end_of(prompt_positions, previous) or 0 :]
            for opening in (tail, tail.removesuffix(delimiters.prefill)):
                if text.startswith(opening, anchor):
                    return anchor + len(opening)
        raise self._template_error(f"opens message {index + 1} with something other than its generation prompt")

    def _prompts(self, located: _Located, previous: int, index: int) -> Iterator[str]:
        """Generation prompts for a message: first without the middle of a long chat, and then from all of it.

        Only a prompt's end is used. To render all earlier messages for every turn would take quadratic time.
        """
        messages, first = located.with_marks, located.first_assistant_turn
        latest = next((i for i in range(previous, first, -1) if located.role(i) == "assistant"), first)
        if latest - first >= _MIN_MESSAGES_LEFT_OUT:
            # A template may insist on what was left out. It is then given everything.
            with suppress(BadRow):
                yield self._render(messages[: max(first, 1)] + messages[latest:index], located.chat, prompt=True)
        yield self._render(messages[:index], located.chat, prompt=True)

    def _end(self, text: str, index: int, anchor: int, limit: int) -> int:
        if found := self.delimiters.closers.search(text, anchor, limit):
            return found.end()
        raise self._template_error(f"does not close message {index + 1} with an end-of-turn token")

    def _masked(self, located: _Located, index: int, start: int) -> Iterator[Span]:
        for key, spans in located.chat.masked.get(index, {}).items():
            end = located.positions.get((index, "text" if key == "content" else "reasoning"))
            if end is None:
                continue
            found = find_masked(located.chat.messages[index][key], spans, located.text, (start, end))
            if found is None:
                raise self._template_error(f"rewrites the part of message {index + 1} that is masked")
            yield from found

    def _check_results(self, located: _Located, spans: list[Span]) -> None:
        """However a template lays out a turn, a tool's result is never trained."""
        for (index, _), position in located.positions.items():
            if located.role(index) == "tool":
                following = bisect.bisect_left(spans, (position, 0))
                if following and position < spans[following - 1][1]:
                    raise self._template_error(f"puts message {index + 1}, a tool's result, inside an assistant turn")

    def _findings(self, located: _Located) -> Findings:
        chat, positions = located.chat, located.positions
        findings: Findings = set()
        for index, message in enumerate(chat.messages):
            is_marked = message["content"].strip() and located.with_marks[index] is not message
            is_dropped = is_marked and (index, "text") not in positions
            if is_dropped and message["role"] in _DROPPED:
                findings.add(_DROPPED[message["role"]])
            if "tool_calls" in message:
                if (index, "calls") not in positions:
                    findings.add(RowNotice.DROPPED_CALLS)
                elif is_dropped:
                    findings.add(RowNotice.DROPPED_CALL_TEXT)
            if self.delimiters.closers.search(message["content"]):
                findings.add(RowNotice.CLOSER_IN_TEXT)
        if _drops_reasoning(located):
            findings.add(RowNotice.DROPPED_REASONING)
        if chat.tools and self._template.render(self._tokenizer, chat.messages) == located.text:
            findings.add(RowNotice.DROPPED_TOOLS)
        return findings

    def _unread(self, located: _Located) -> Iterator[Unread]:
        """The keys and variables that the template is given but does not use."""
        template, chat = self._template, located.chat
        filled_keys = {key for message in chat.messages for key, value in message.items() if not is_empty(value)}
        for key in itertools.filterfalse(_is_known, filled_keys):
            if not template.reads(key) or self._is_same_without(key, located):
                yield Unread(RowNotice.UNREAD_KEY, str(key))
        for name, value in chat.template_kwargs.items():
            if name not in template.kwargs or not template.reads(name):
                yield from unread(RowNotice.UNREAD_VARIABLE, {name: value})

    def _is_same_without(self, key: str, located: _Located) -> bool:
        """A common name such as "type" or "id" may stand in a template's code for something else."""
        messages = [{name: value for name, value in m.items() if name != key} for m in located.chat.messages]
        try:
            return self._render(messages, located.chat) == located.text
        except BadRow:
            return False

    def _render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        return self._template.render(self._tokenizer, messages, chat.tools, prompt=prompt)

    def _template_error(self, cause: str) -> BadRow:
        return BadRow(
            f"the tokens to train cannot be found, because {self._template.name} {cause}. "
            "Another can be named with --chat_template."
        )


def _is_known(key: str) -> bool:
    return key in ("role", "content", "tool_calls") or meaning_of("template_key", key) is not None


def _is_plain(message: Message) -> bool:
    content = message["content"]
    return message.keys() == {"role", "content"} and content != "" and content == content.strip()


def _drops_reasoning(located: _Located) -> bool:
    """Templates are meant to drop the reasoning of earlier rounds, but not what follows the user's last message."""
    messages = located.chat.messages
    asked = next((index for index in reversed(range(len(messages))) if located.role(index) == "user"), -1)
    position = end_of(located.positions, asked) or 0
    for message in messages[asked + 1 :]:
        if message["role"] == "assistant" and (position := located.text.find(_reasoning(message), position)) < 0:
            return True
    return False


def _reasoning(message: Message) -> str:
    """An assistant turn's reasoning, in a field of its own or between <think> tags."""
    thought, is_closed, _ = message["content"].partition("</think>")
    fields = filter(None, map(message.get, REASONING_KEYS))
    reasoning = next(fields, thought.rpartition("<think>")[2] if is_closed else "")
    return str(reasoning).strip()
