"""Rendering a chat, and finding the characters that the model itself would have to produce."""

from dataclasses import dataclass
from typing import Any

from finetune.inputs.clm.delimiters import learn_delimiters
from finetune.inputs.clm.marks import Positions, end_of, has_reasoning, marked, unmarked
from finetune.inputs.clm.records import BadRow, Chat, Message, Span
from finetune.inputs.clm.report import Finding
from finetune.inputs.clm.template import Template

_DROPPED = {"system": Finding.DROPPED_SYSTEM, "user": Finding.DROPPED_USER, "tool": Finding.DROPPED_RESULTS}


@dataclass(frozen=True, slots=True)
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
        self.delimiters = learn_delimiters(template, tokenizer)

    def render(self, chat: Chat) -> Rendered:
        with_marks = [marked(message, index) for index, message in enumerate(chat.messages)]
        text, probe = self._render([chat.messages, with_marks], chat)
        restored, positions = unmarked(probe)
        findings = self._findings(chat, text, positions)
        if restored != text:
            # Some templates take switches such as "/no_think" out of the system prompt, and trim what is left.
            with_marks = [m if m["role"] == "system" else marked(m, index) for index, m in enumerate(chat.messages)]
            restored, positions = unmarked(self._render([with_marks], chat)[0])
        if restored != text:
            raise self._lost("rewrites the messages' text")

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

        prompt, prompt_positions = unmarked(self._render([earlier], chat, prompt=True)[0])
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

    def _findings(self, chat: Chat, text: str, positions: Positions) -> set[Finding]:
        findings = set()
        for index, message in enumerate(chat.messages):
            if message["role"] in _DROPPED and (index, "text") not in positions and message["content"].strip():
                findings.add(_DROPPED[message["role"]])
            if "tool_calls" in message:
                if (index, "calls") not in positions:
                    findings.add(Finding.DROPPED_CALLS)
                elif (index, "text") not in positions and message["content"].strip():
                    findings.add(Finding.DROPPED_REMARK)
            if self.delimiters.closers.search(message["content"]):
                findings.add(Finding.CLOSER_IN_TEXT)
        # Templates are meant to drop the reasoning of earlier turns, but not that of the last.
        if has_reasoning(chat.messages[-1]) and (len(chat.messages) - 1, "reasoning") not in positions:
            findings.add(Finding.DROPPED_REASONING)
        if chat.tools and self._template.render(self._tokenizer, [chat.messages]) == [text]:
            findings.add(Finding.DROPPED_TOOLS)
        return findings

    def _render(self, chats: list[list[Message]], chat: Chat, *, prompt: bool = False) -> list[str]:
        return self._template.render(self._tokenizer, chats, chat.tools, prompt=prompt)

    def _lost(self, cause: str) -> BadRow:
        return BadRow(
            f"the tokens to train cannot be found, because {self._template.name} {cause}. "
            "Another can be named with --chat_template."
        )
