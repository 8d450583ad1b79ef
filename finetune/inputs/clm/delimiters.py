"""How a chat template opens and closes the assistant's turns, learned by rendering a few made-up chats."""

import re
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from finetune.inputs.clm.marks import end_of, marked, unmarked
from finetune.inputs.clm.records import BadRow, Message, shared_length
from finetune.inputs.clm.template import Template

_QUESTION = {"role": "user", "content": "Q"}
_ANSWER = {"role": "assistant", "content": "A"}
_FUNCTION = {"name": "f", "description": "F", "parameters": {"type": "object", "properties": {}}}
# Mistral's templates accept only ids of nine characters.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


@dataclass(frozen=True)
class Delimiters:
    opening: str
    """What stands between a user's last word and the point where the model takes over."""
    header: str
    """The end of `opening` that `add_generation_prompt` adds. It is empty in Mistral's templates."""
    prefill: str
    """What a generation prompt has after the header though a finished turn may not, such as an open `<think>`."""
    closers: re.Pattern[str]
    """Matches any token that ends a turn of the assistant's."""
    stop_ids: dict[str, int]
    """The closers that end a last turn, at which generation must stop."""


def learn_delimiters(template: Template, tokenizer: Any) -> Delimiters:
    def after(index: int, chat: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """What the template writes between one message's words and the next one's."""
        [rendered] = template.render(tokenizer, [[marked(m, i) for i, m in enumerate(chat)]], tools, prompt=prompt)
        text, positions = unmarked(rendered)
        start, end = end_of(positions, index), end_of(positions, index + 1)
        if start is None:
            raise BadRow(f"{template.name} leaves out what the {chat[index]['role']} says.")
        return text[start:] if end is None else text[start:end].removesuffix(chat[index + 1]["content"])

    try:
        unprompted, prompted = after(0, [_QUESTION]), after(0, [_QUESTION], prompt=True)
        before_earlier = after(0, [_QUESTION, _ANSWER, _QUESTION])
        after_last, after_earlier = after(1, [_QUESTION, _ANSWER]), after(1, [_QUESTION, _ANSWER, _QUESTION])
    except BadRow as fault:
        raise UsageError(
            f"the answers cannot be found even in a simple chat: {fault} Pass another with --chat_template."
        ) from fault

    added = tokenizer.get_added_vocab()
    tokens = re.compile("|".join(re.escape(t) for t in sorted(added, key=len, reverse=True) if t.strip()) or "(?!)")
    last, earlier = tokens.findall(after_last), tokens.findall(after_earlier)
    if not last:
        raise UsageError(_no_closer(template, after_last))
    # The EOS may follow a lesser token in every turn (Command R). If only in the last (Phi-3), it closes no turn.
    eos = tokenizer.eos_token
    stops, others = ([eos], []) if eos in last and eos in earlier else (last[:1], earlier[:1])
    try:
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        after_call = tokens.findall(after(1, [_QUESTION, calling], [{"type": "function", "function": _FUNCTION}]))
    except BadRow:
        # The template has no tool calls. Rows that do are reported as they come.
        after_call = []
    if stops[0] not in after_call:
        stops += after_call[-1:]

    opening = prompted[: shared_length(prompted, before_earlier)]
    # A prompt that parts from the finished turn inside a token: `<think>` and `</think>` share only a character.
    opening = next(
        (opening[: m.start()] for m in tokens.finditer(prompted) if m.start() < len(opening) < m.end()), opening
    )
    return Delimiters(
        opening=opening,
        header=opening[shared_length(opening, unprompted) :],
        prefill=prompted[len(opening) :],
        closers=re.compile("|".join(map(re.escape, [*stops, *others]))),
        stop_ids={token: added[token] for token in stops},
    )


def _no_closer(template: Template, ending: str) -> str:
    fault = f"{template.name} ends an answer with"
    if ending.strip():
        return (
            f"{fault} {ending.strip()!r}, which is not a special token of this tokenizer, so generation would never "
            "stop. Add the template's markers with --added_special_tokens, or pass --chat_template plain."
        )
    return (
        f"{fault} no token, so the model would never learn to stop. Write {{{{ eos_token }}}} after each answer in "
        "the template, or pass --chat_template plain."
    )
