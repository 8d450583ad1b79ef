"""From the many ways of writing a conversation to the one that chat templates take."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finetune.inputs.chat.masks import pop_mask, split_by_offsets
from finetune.inputs.chat.records import BadRow, Message, Span
from finetune.inputs.chat.report import Findings, RowNotice, unread
from finetune.inputs.chat.spellings import REASONING_KEYS, SPELLINGS, meaning_of, translate
from finetune.inputs.chat.tools import read_call, text_and_calls
from finetune.inputs.chat.values import parsed, read_list, read_text, shown

_CALLING_ROLES = ("calling_turn", "added_call")


class ContentPart(NamedTuple):
    key: str
    """The key of the message that it goes under."""
    value: Any
    is_trained: bool = True


@dataclass
class Turn:
    """A message while it is still in parts, each of which is trained or not."""

    role: str
    parts: list[ContentPart]
    other_keys: dict[str, Any] = field(default_factory=dict)
    is_marked_to_train: bool = False
    """Whether the row itself says to train this assistant turn, or a part of it."""

    @classmethod
    def of(cls, role: str, text: str) -> "Turn":
        return cls(role, [ContentPart("content", text)])

    @property
    def is_trained(self) -> bool:
        if self.role != "assistant":
            return False
        filled = [part for part in self.parts if part.key == "tool_calls" or part.value.strip()]
        return any(part.is_trained for part in filled or self.parts)

    def as_context(self) -> "Turn":
        return Turn(self.role, [part._replace(is_trained=False) for part in self.parts], self.other_keys)

    def message(self) -> Message:
        values: dict[str, list[Any]] = {"content": []}
        for part in self.parts:
            values.setdefault(part.key, []).append(part.value)
        joined = {key: items if key == "tool_calls" else "".join(items) for key, items in values.items()}
        return {"role": self.role, **self.other_keys, **joined}

    def masked(self) -> dict[str, list[Span]]:
        """For each of the message's texts, the characters that are not trained."""
        spans: dict[str, list[Span]] = {}
        lengths: dict[str, int] = {}
        for key, value, is_trained in self.parts:
            if key != "tool_calls" and value:
                start = lengths.get(key, 0)
                lengths[key] = start + len(value)
                if not is_trained:
                    spans.setdefault(key, []).append((start, lengths[key]))
        return spans


def read_turns(value: Any, where: str, findings: Findings) -> list[Turn]:
    turns: list[Turn] = []
    for index, item in enumerate(read_list(value, where)):
        try:
            for raw in _messages_in(parsed(item)):
                _add_message(raw, turns, findings)
        except BadRow as error:
            raise BadRow(f"message {index + 1} of {where} {error}") from None
    return turns


def spelled_messages(value: Any) -> list[Any] | None:
    """The list of messages that a text cell spells out, if it does."""
    items = parsed(value)
    return items if isinstance(items, list) and items and all(map(is_message, items)) else None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "role" in value or role_meaning(translate("message", value)[0].get("role")) is not None


def role_meaning(speaker: Any) -> str | None:
    return meaning_of("role", speaker.strip().lower()) if isinstance(speaker, str) else None


def _messages_in(item: Any) -> Iterator[dict[str, Any]]:
    """The message itself, or those that an object with no role stands for."""
    if not isinstance(item, dict):
        raise BadRow(f'must be an object with "role" and "content", not {shown(item)}.')
    if any(item.get(key) is not None for key in item if meaning_of("message", key) == "role"):
        yield item
    # OpenAI's Responses API lists calls and their results between the messages.
    elif (kind := meaning_of("part_type", item.get("type"))) in ("call", "result"):
        yield {"role": "tool_call", "content": item} if kind == "call" else {"role": "tool", "content": [item]}
    else:
        # ms-swift writes a round as {"human": ..., "assistant": ...}.
        speakers = {role_meaning(key): key for key, text in item.items() if text is not None}
        if not {"user", "assistant"} <= speakers.keys():
            raise BadRow('has no "role".')
        rest = dict(item)
        for role in ("system", "user"):
            if role in speakers:
                yield {"role": role, "content": rest.pop(speakers[role])}
        completion = rest.pop(speakers["assistant"])
        yield rest | {"role": "assistant", "content": completion}


def _add_message(raw: dict[str, Any], turns: list[Turn], findings: Findings) -> None:
    known, rest = translate("message", raw)
    meaning = role_meaning(known["role"])
    if meaning is None:
        raise BadRow(f'has "role" {shown(known["role"])}, which is not system, user, assistant or tool.')
    content, calls = known.get("content"), known.get("tool_calls")
    if meaning in _CALLING_ROLES and not calls:
        content, calls = text_and_calls(content)
        if not calls:
            raise BadRow('has no "content".')

    reader = _MessageReader("assistant" if meaning in _CALLING_ROLES else meaning, findings)
    mask = reader.mask(rest)
    if (calls and content in (None, [])) or (meaning == "tool" and content is None):
        content = ""
    reasoning_keys = [key for key in REASONING_KEYS if isinstance(rest.get(key), str) or _part_types(rest.get(key))]
    offsets = {name: known[name] for name in ("offsets", "reasoning_offsets") if name in known}
    # Once a message has offsets, what none of them covers is context, in its reasoning as in its content.
    has_ranges = any(offsets.values())
    for key, text in {**{key: rest.pop(key) for key in reasoning_keys}, "content": content}.items():
        if has_ranges:
            reader.add_ranges(text, offsets.get("offsets" if key == "content" else "reasoning_offsets") or [], key)
        else:
            reader.add_content(text, key)
    if calls:
        reader.add_calls(calls)

    turn = Turn(reader.role, reader.parts, rest, reader.is_marked_to_train)
    # To Axolotl, an empty list of offsets means that nothing is trained.
    if mask is False or (mask is None and [] in offsets.values() and not has_ranges):
        turn = turn.as_context()
    turns += reader.results
    if not turn.parts:
        turns[-1].other_keys = rest | turns[-1].other_keys
    elif meaning == "added_call" and turns and turns[-1].role == "assistant":
        turns[-1].parts += turn.parts
        turns[-1].other_keys |= turn.other_keys
    else:
        turns.append(turn)
    last = turns[-1]
    if any(part.key == "tool_calls" and not part.is_trained for part in last.parts) and last.is_trained:
        raise BadRow("masks a tool call but not the rest of its turn. Mask all of the turn, or only its text.")


class _MessageReader:
    """Collects one message's parts, and the tools' results that it carries, which become turns of their own."""

    def __init__(self, role: str, findings: Findings) -> None:
        self.role = role
        self.parts: list[ContentPart] = []
        self.results: list[Turn] = []
        self.is_marked_to_train = False
        self._findings = findings

    def mask(self, keys: dict[str, Any]) -> bool | None:
        mask = pop_mask(keys)
        self._note(mask)
        return mask

    def add_content(self, content: Any, key: str = "content") -> None:
        if content is None:
            raise BadRow('has no "content".')
        types = _part_types(content)
        if self.role == "tool" and not isinstance(content, str) and types not in ({"text"}, {"result"}):
            self.parts.append(ContentPart(key, json.dumps(content, ensure_ascii=False, default=str)))
        elif types:
            for part in _as_list(content):
                self._add_part(part, key)
        else:
            self.parts.append(ContentPart(key, read_text(content, 'has "content" that')))

    def add_ranges(self, content: Any, ranges: Any, key: str) -> None:
        text = read_text(content, f'has offsets, and "{key}" that')
        for piece, is_trained in split_by_offsets(text, ranges, self._findings):
            self.parts.append(ContentPart(key, piece, is_trained))
            self._note(is_trained if piece else None)

    def add_calls(self, value: Any) -> None:
        if self.role != "assistant":
            raise BadRow('has "tool_calls", which only the assistant can make.')
        for raw in _as_list(parsed(value)):
            call, rest = read_call(raw)
            self.parts.append(ContentPart("tool_calls", call, self._is_trained(rest)))

    def _add_part(self, part: dict[str, Any], key: str) -> None:
        match meaning_of("part_type", part["type"]):
            case "call":
                self.add_calls(part)
            case "result":
                self._add_result(part)
            case "text" | "reasoning" as kind:
                known, rest = translate("part", part)
                text = read_text(known.get("text"), 'has a part whose "text"')
                is_inline_reasoning = kind == "reasoning" and key == "content"
                self.parts.append(
                    ContentPart(REASONING_KEYS[0] if is_inline_reasoning else key, text, self._is_trained(rest))
                )
            case _:
                raise BadRow(f'has a "content" part of type {shown(part["type"])}, and only text can be trained on.')

    def _add_result(self, part: dict[str, Any]) -> None:
        if self.role == "assistant":
            raise BadRow("has a tool's result among the assistant's parts. Give the result a message of its own.")
        known, rest = translate("result", part)
        self._is_trained(rest)
        result = _MessageReader("tool", self._findings)
        result.add_content(known.get("content", ""))
        source = {key: known[key] for key in SPELLINGS["template_key"]["source"] if key in known}
        self.results += [*result.results, Turn("tool", result.parts, source)]

    def _is_trained(self, keys: dict[str, Any]) -> bool:
        """Read the mask among a part's or a call's remaining keys. The rest reach no template, so they are reported."""
        mask = self.mask(keys)
        self._findings.update(unread(RowNotice.UNREAD_KEY, keys))
        return mask is not False

    def _note(self, mask: bool | None) -> None:
        if mask is True and self.role != "assistant":
            self._findings.add(RowNotice.PROMPT_MARKED_TO_TRAIN)
        elif mask is True:
            self.is_marked_to_train = True
        elif mask is False and self.role == "assistant":
            self._findings.add(RowNotice.MASKED)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _part_types(content: Any) -> set[str | None]:
    """The meanings of the types of a part or a list of parts. Empty for any other content."""
    if not isinstance(content, list | dict):
        return set()
    parts = _as_list(content)
    if not all(isinstance(part, dict) and part.get("type") is not None for part in parts):
        return set()
    return {meaning_of("part_type", part["type"]) for part in parts}
