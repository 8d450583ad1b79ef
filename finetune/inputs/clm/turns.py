"""Rendering a chat, and finding the characters that the model itself would have to produce."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from finetune.inputs.clm.delimiters import learn_delimiters
from finetune.inputs.clm.marks import Positions, end_of, filled, mark, marked, unmarked
from finetune.inputs.clm.messages import with_quoted_arguments
from finetune.inputs.clm.records import BadRow, Chat, Message, Span
from finetune.inputs.clm.report import Finding
from finetune.inputs.clm.template import Template

_DROPPED = {"system": Finding.DROPPED_SYSTEM, "user": Finding.DROPPED_USER, "tool": Finding.DROPPED_RESULTS}


@dataclass(frozen=True)
class Rendered:
    text: str
    trained: list[Span]
    findings: set[Finding]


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
        text = self._render(chat.messages, chat)
        with_marks, positions = self._locate(chat, text)
        findings = self._findings(chat, text, with_marks, positions)
        spans = []
        for index in chat.trained:
            message = chat.messages[index]
            if "tool_calls" in message and (index, "calls") not in positions:
                # What is left of this turn would teach the model to say nothing where it should call a tool.
                continue
            end = end_of(positions, index)
            if end is not None:
                start = self._start(chat, with_marks[:index], text, positions)
                if start > end:
                    raise self._lost(f"moves message {index + 1}")
                spans.append((start, self._end(message, index, text, positions, end)))
            elif message["content"].strip():
                raise self._lost(f"leaves out message {index + 1}")
            else:
                findings.add(Finding.EMPTY_ANSWER)
        return Rendered(text, spans, findings)

    def _locate(self, chat: Chat, text: str) -> tuple[list[Message], Positions]:
        """Messages with marks that leave `text` as it is, and where the marks fall in it."""
        with_marks = [marked(message, index) for index, message in enumerate(chat.messages)]
        if not chat.tools and all(map(_is_plain, chat.messages)):
            # Most chats differ only in their words. Filling in an outline, where that gives the text, halves the work.
            outline = self._outline(tuple(message["role"] for message in chat.messages))
            restored, positions = unmarked(filled(outline, chat.messages))
            if restored == text:
                return with_marks, positions
        # Some templates take switches such as "/no_think" out of the system prompt, and trim what is left.
        bare_system = [m if m["role"] == "system" else copy for m, copy in zip(chat.messages, with_marks, strict=True)]
        for attempt in (with_marks, bare_system):
            restored, positions = unmarked(self._render(attempt, chat))
            if restored == text:
                return attempt, positions
        raise self._lost("rewrites the messages' text")

    def _render_outline(self, roles: tuple[str, ...]) -> str:
        marks = [{"role": role, "content": mark(index, "text")} for index, role in enumerate(roles)]
        return self._template.render(self._tokenizer, marks)

    def _start(self, chat: Chat, earlier: list[Message], text: str, positions: Positions) -> int:
        index, delimiters = len(earlier), self.delimiters
        if not earlier:
            # A chat with no messages cannot be rendered, so there is no prompt to compare with.
            if delimiters.header and (found := text.find(delimiters.header)) >= 0:
                return found + len(delimiters.header)
            raise self._lost("gives an opening answer no header")

        previous = next((i for i in reversed(range(index)) if end_of(positions, i) is not None), -1)
        anchor = end_of(positions, previous) or 0
        # By far the commonest case, in which the opening that was learned beforehand saves a rendering.
        follows_user = previous == index - 1 and earlier[-1]["role"] == "user"
        if follows_user and not earlier[-1]["content"][-1:].isspace():
            openings = [delimiters.opening + delimiters.prefill, delimiters.opening]
            for opening in openings:
                if text.startswith(opening, anchor):
                    return anchor + len(opening)

        prompt, prompt_positions = unmarked(self._render(earlier, chat, prompt=True))
        tail = prompt[end_of(prompt_positions, previous) or 0 :]
        for opening in (tail, tail.removesuffix(delimiters.prefill)):
            if text.startswith(opening, anchor):
                return anchor + len(opening)
        raise self._lost(f"opens message {index + 1} with something other than its generation prompt")

    def _end(self, message: Message, index: int, text: str, positions: Positions, anchor: int) -> int:
        closers = self.delimiters.closers
        # A call's arguments come after its mark, where a closer among them would pass for the real one.
        if "tool_calls" in message and (found := closers.search(str(message["tool_calls"]))):
            raise BadRow(f'the "tool_calls" of message {index + 1} hold {found[0]}, the token that ends a turn.')
        limit = end_of(positions, index + 1) or len(text)
        if found := closers.search(text, anchor, limit if limit > anchor else len(text)):
            return found.end()
        raise self._lost(f"does not close message {index + 1} with an end-of-turn token")

    def _findings(self, chat: Chat, text: str, with_marks: list[Message], positions: Positions) -> set[Finding]:
        findings = set()
        for index, message in enumerate(chat.messages):
            is_marked = message["content"].strip() and with_marks[index] is not message
            is_dropped = is_marked and (index, "text") not in positions
            if is_dropped and message["role"] in _DROPPED:
                findings.add(_DROPPED[message["role"]])
            if "tool_calls" in message:
                if (index, "calls") not in positions:
                    findings.add(Finding.DROPPED_CALLS)
                elif is_dropped:
                    findings.add(Finding.DROPPED_REMARK)
            if self.delimiters.closers.search(message["content"]):
                findings.add(Finding.CLOSER_IN_TEXT)
        # Templates are meant to drop the reasoning of earlier turns, but not that of the last.
        if _reasoning(chat.messages[-1]) not in text:
            findings.add(Finding.DROPPED_REASONING)
        if chat.tools and self._template.render(self._tokenizer, chat.messages) == text:
            findings.add(Finding.DROPPED_TOOLS)
        return findings

    def _render(self, messages: list[Message], chat: Chat, *, prompt: bool = False) -> str:
        return self._template.render(self._tokenizer, messages, chat.tools, prompt=prompt)

    def _lost(self, cause: str) -> BadRow:
        return BadRow(
            f"the tokens to train cannot be found, because {self._template.name} {cause}. "
            "Another can be named with --chat_template."
        )


def _is_plain(message: Message) -> bool:
    content = message["content"]
    return message.keys() == {"role", "content"} and content != "" and content == content.strip()


def _reasoning(message: Message) -> str:
    """What an answer has thought aloud, in a field of its own or between <think> tags."""
    thought, is_closed, _ = message["content"].partition("</think>")
    fields = filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking")))
    reasoning = next(fields, thought.rpartition("<think>")[2] if is_closed else "")
    return str(reasoning).strip()
