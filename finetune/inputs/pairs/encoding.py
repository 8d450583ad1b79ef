"""From a prompt and its answers to token ids. This is the work that runs in parallel."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.inputs.chat.marks import mark
from finetune.inputs.chat.records import BadRow, Chat, Completion, shared_length, size_of
from finetune.inputs.chat.renderers import Renderers
from finetune.inputs.chat.report import Findings, RowNotice
from finetune.inputs.chat.template import Template, leading_ids
from finetune.inputs.pairs.records import Answers, Side
from finetune.inputs.pairs.sides import is_blank
from finetune.inputs.rows import Place
from finetune.inputs.tokenising.entries import Entry
from finetune.inputs.tokenising.texts import (
    MAX_CHAT_CHARACTERS,
    check_characters,
    eos_id,
    tokenise,
    tokenised_characters,
    unsafe_truncation,
    up_to_eos,
)

# Stands in for an empty answer, in which the renderer could not find the turn. It is taken out again.
_FILLER = mark(0, "text").upper()


class EncodedSide(NamedTuple):
    ids: list[int]
    prompt_length: int
    """How many of `ids` are the prompt. 0 for a reward model, which makes no distinction."""
    stop_ids: Collection[int] = ()


class Encoded(NamedTuple):
    sides: list[EncodedSide]
    label: bool | None
    margin: float | None
    is_chat: bool
    findings: Findings


class PairEncoder:
    """With `scores_texts`, a side is all of the text that a reward model reads. Otherwise it ends with its answer."""

    def __init__(self, tokenizer: Any, template: Template | None, max_length: int, *, scores_texts: bool) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._scores_texts = scores_texts
        self._renderers = Renderers(template, tokenizer)
        self._leading = leading_ids(tokenizer)
        # What an encoder's tokenizer puts after any text, such as [SEP], takes the place of an EOS token.
        around = tokenizer("a")["input_ids"]
        self._trailing = around[len(self._leading) + len(self._ids("a")) :] if scores_texts else []

    def __call__(self, entries: list[Entry[Answers]]) -> list[tuple[Place | str, Encoded | BadRow]]:
        return [(entry.place, self._encoded(entry)) for entry in entries]

    def encode(self, side: Side, findings: Findings) -> EncodedSide:
        """Adds to `findings`, or raises BadRow."""
        if size_of(side) > MAX_CHAT_CHARACTERS:
            raise BadRow(f"a prompt and an answer may have {MAX_CHAT_CHARACTERS:,} characters, and these have more.")
        if isinstance(side, Completion):
            return self._joined(side)
        if not self._scores_texts:
            return self._answer_in_chat(side, findings)
        rendered = self._renderers.of(side).render(replace(side, trained=[], masked={}))
        findings.update(rendered.findings)
        return EncodedSide(self._ids(rendered.text), 0)

    def _encoded(self, entry: Entry[Answers]) -> Encoded | BadRow:
        record, findings = entry.record, set(entry.findings)
        if isinstance(record, BadRow):
            return record
        try:
            sides = [self.encode(side, findings) for side in record.sides]
        except BadRow as error:
            return error
        if not self._scores_texts and not all(side.prompt_length for side in sides):
            return BadRow(
                "there is no prompt to predict an answer's first token from. If it is in a column that is not used, "
                "name that with --prompt_column."
            )
        return Encoded(sides, record.label, record.margin, isinstance(record.sides[0], Chat), findings)

    def _joined(self, side: Completion) -> EncodedSide:
        text = up_to_eos(side.prompt + side.completion, self._tokenizer)
        eos = None if self._trailing else self._tokenizer.eos_token
        if eos and not (text.endswith(eos) and side.completion.strip()):
            text += eos
        ids = self._ids(text)
        # Text that spells out its own BOS or EOS does not get a second.
        leading = [] if ids[: len(self._leading)] == self._leading else self._leading
        if self._scores_texts:
            trailing = [] if ids[-len(self._trailing) :] == self._trailing else self._trailing
            if not (ids := leading + ids + trailing):
                raise BadRow("the text is empty.")
            return EncodedSide(ids, 0)
        prompt_length = len(leading) + self._prompt_length(side.prompt, ids)
        return EncodedSide(leading + ids, prompt_length, [eos_id(self._tokenizer)])

    def _answer_in_chat(self, chat: Chat, findings: Findings) -> EncodedSide:
        *earlier, last = chat.messages
        if is_blank(last):
            chat = replace(chat, messages=[*earlier, last | {"content": last["content"] + _FILLER}])
        renderer = self._renderers.of(chat)
        rendered = renderer.render(chat)
        has_calls = any("tool_calls" in chat.messages[index] for index in chat.trained)
        if not rendered.trained or (has_calls and RowNotice.DROPPED_CALLS in rendered.findings):
            raise BadRow("the chat template drops the answer's tool calls. Another can be named with --chat_template.")
        findings.update(rendered.findings)
        start, end = rendered.trained[0][0], rendered.trained[-1][1]
        prompt, answer = rendered.text[:start], rendered.text[start:end]
        ids = self._ids(prompt + answer.replace(_FILLER, ""))
        return EncodedSide(ids, self._prompt_length(prompt, ids), renderer.delimiters.stop_ids & {ids[-1]})

    def _prompt_length(self, prompt: str, ids: list[int]) -> int:
        """The answer starts where the text's tokens depart from the prompt's own, so it has a token that spans both."""
        return shared_length(self._ids(prompt), ids)

    def _ids(self, text: str) -> list[int]:
        # The tokenizer's memory grows with the text, so what lies far past `max_length` is dropped first.
        start = text[: tokenised_characters(self._max_length)]
        check_characters(start)
        (ids,) = tokenise(self._tokenizer, [start])["input_ids"]
        if len(start) < len(text) and (error := unsafe_truncation(start, ids, self._max_length)):
            raise error
        return ids
