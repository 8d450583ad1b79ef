"""How a chat template opens and closes the assistant's turns, learned by rendering a few made-up chats."""

import re
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from finetune.inputs.chat.marks import end_of, marked, unmarked
from finetune.inputs.chat.records import BadRow, Message, shared_length
from finetune.inputs.chat.template import Template
from finetune.inputs.chat.tools import with_quoted_arguments

_QUESTION = {"role": "user", "content": "Q"}
_REPLY = {"role": "assistant", "content": "A"}
_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}]
# Mistral's templates accept only ids of nine characters.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


@dataclass(frozen=True)
class Delimiters:
    opening: str
    """What stands between the end of a user's text and the start of generation."""
    header: str
    """The end of `opening` that `add_generation_prompt` adds. It is empty in Mistral's templates."""
    prefill: str
    """What a generation prompt has after the header though a finished turn may not, such as an open `<think>`."""
    closers: re.Pattern[str]
    """Matches any token that ends a turn of the assistant's."""
    stop_ids: frozenset[int]
    """The closers that end a last turn, at which generation must stop."""
    quotes_arguments: bool
    """Whether the template needs a tool call's arguments as a string, as DeepSeek's do."""


@dataclass(frozen=True)
class _TemplateProbe:
    template: Template
    tokenizer: Any

    def after(self, index: int, chat: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """What the template writes between one message's text and the next one's."""
        with_marks = [marked(message, number) for number, message in enumerate(chat)]
        text, positions = unmarked(self.template.render(self.tokenizer, with_marks, tools, prompt=prompt))
        start, end = end_of(positions, index), end_of(positions, index + 1)
        if start is None:
            raise BadRow(f"{self.template.name} leaves out what the {chat[index]['role']} says.")
        return text[start:] if end is None else text[start:end].removesuffix(chat[index + 1]["content"])

    def after_call(self, calling: Message) -> str | None:
        """None if the template refuses or drops the call. Rows that have calls are then reported as they come."""
        try:
            return self.after(1, [_QUESTION, calling], _TOOLS)
        except BadRow:
            return None


def learn_delimiters(template: Template, tokenizer: Any) -> Delimiters:
    probe = _TemplateProbe(template, tokenizer)
    try:
        unprompted, prompted = probe.after(0, [_QUESTION]), probe.after(0, [_QUESTION], prompt=True)
        before_earlier, after_earlier = (probe.after(index, [_QUESTION, _REPLY, _QUESTION]) for index in (0, 1))
        after_last = probe.after(1, [_QUESTION, _REPLY])
    except BadRow as error:
        raise UsageError(
            f"the assistant's turns cannot be found even in a simple chat: {error} Pass another with --chat_template."
        ) from error
    after_call = probe.after_call(_CALLING)
    after_quoted_call = probe.after_call(with_quoted_arguments(_CALLING)) if after_call is None else None

    added = tokenizer.get_added_vocab()
    tokens = re.compile("|".join(re.escape(t) for t in sorted(added, key=len, reverse=True) if t.strip()) or "(?!)")
    last, earlier, call = map(tokens.findall, (after_last, after_earlier, after_call or after_quoted_call or ""))
    if not last:
        raise UsageError(_no_closer(template, after_last, earlier))
    # The EOS may follow another token in every turn (Command R). If only in the last (Phi-3), it closes no turn.
    eos = tokenizer.eos_token
    stops, others = ([eos], []) if eos in last and eos in earlier else (last[:1], earlier[:1])
    if stops[0] not in call:
        stops += call[-1:]

    # The prompt may diverge from a finished turn inside a token: `<think>` and `</think>` share a "<".
    shared = shared_length(prompted, before_earlier)
    shared = next(
        (found.start() for found in tokens.finditer(prompted) if found.start() < shared < found.end()), shared
    )
    return Delimiters(
        opening=prompted[:shared],
        header=prompted[shared_length(prompted, unprompted) : shared],
        prefill=prompted[shared:],
        closers=re.compile("|".join(map(re.escape, [*stops, *others]))),
        stop_ids=frozenset(added[token] for token in stops),
        quotes_arguments=after_quoted_call is not None,
    )


def _no_closer(template: Template, ending: str, after_earlier_turns: list[str]) -> str:
    if ending.strip():
        return (
            f"{template.name} ends an assistant turn with {ending.strip()!r}, which is not a special token of this "
            "tokenizer, so generation would never stop. Add the template's markers with --added_special_tokens, or "
            "pass --chat_template plain."
        )
    closer = after_earlier_turns[0] if after_earlier_turns else "{{ eos_token }}"
    return (
        f"{template.name} puts no token after a chat's last assistant turn, so the model would not learn to stop. Pass "
        f"--chat_template with a copy that writes {closer} there, or --chat_template plain."
    )
