"""From OpenAI's and ShareGPT's ways of writing a conversation to the one that chat templates take."""

import ast
import json
import re
from typing import Any

from finetune.inputs.clm.records import BadRow, Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
# The keys that are translated here. Any other, such as `name` or `reasoning_content`, goes on to the template.
_TRANSLATED = frozenset({"role", "from", "content", "value", "weight", "tool_calls", "function_call"})
# Other toolkits' spellings of `"weight": 0`.
_SWITCHES = ("loss", "train", "training")
# A string, which must stay as it is, or the space with which numpy parts the items of an array.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=[\d}\]])\s++(?=[-\d{\[])""")


def read_messages(value: Any, where: str) -> tuple[list[Message], list[int]]:
    """The messages, and the indices of the assistant's turns that are not switched off by `"weight": 0`."""
    messages, trained = [], []
    for index, raw in enumerate(read_list(value, where)):
        try:
            message = _message(raw)
            if raw.get("weight") not in (None, 0, 1):
                raise BadRow(f'has "weight" {shown(raw["weight"])}, which must be 0 or 1.')
        except BadRow as fault:
            raise BadRow(f"message {index + 1} of {where} {fault}") from None
        messages.append(message)
        if message["role"] == "assistant" and all(raw.get(key) != 0 for key in ("weight", *_SWITCHES)):
            trained.append(index)
    return messages, trained


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    """Tool definitions in OpenAI's current form, from that form or from the older list of bare functions."""
    if value is None or value == "":
        return None
    tools = []
    for index, tool in enumerate(read_list(value, where)):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f'tool {index + 1} of {where} has no "name".')
        tools.append({"type": "function", "function": function} if function is tool else tool)
    return tools or None


def with_quoted_arguments(message: Message) -> Message:
    """The message with each tool call's arguments as a string of JSON, for the templates that take nothing else."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def spelled_messages(value: Any) -> list[Any] | None:
    """The list of messages that a text cell spells out, if it does."""
    parsed = _parsed(value)
    is_messages = isinstance(parsed, list) and parsed and all(isinstance(m, dict) and "role" in m for m in parsed)
    return parsed if is_messages else None


def read_list(value: Any, where: str) -> list[Any]:
    """A list, or one that was written into a text cell as JSON or, as pandas and `datasets` do, as Python."""
    if value is None:
        raise BadRow(f"{where} is missing.")
    parsed = _parsed(value)
    if not isinstance(parsed, list):
        raise BadRow(f"{where} must be a list, not {shown(value)}.")
    return parsed


def read_text(value: Any, where: str) -> str:
    """Text, or a number that a JSON file or a spreadsheet did not quote."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        raise BadRow(f"{where} is missing.")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{where} must be text, not {shown(value)}.")


def shown(value: Any) -> str:
    """The start of a value, for an error message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def _parsed(value: Any) -> Any:
    """What a string spells, if it spells a list or an object; otherwise the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval, _numpy_list):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _numpy_list(text: str) -> Any:
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ",", text))


def _message(raw: Any) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f'must be an object with "role" and "content", not {shown(raw)}.')
    speaker = raw.get("role") or raw.get("from")
    if speaker is None:
        raise BadRow('has no "role".')
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f'has "role" {shown(speaker)}, which is not system, user, assistant or tool.')
    content = raw.get("value") if raw.get("content") is None else raw["content"]
    calls = raw.get("tool_calls") or raw.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    if calls and role != "assistant":
        raise BadRow('has "tool_calls", which only the assistant can make.')

    is_wordless = (calls and content in (None, [])) or (role == "tool" and content is None)
    message: Message = {"role": role, "content": "" if is_wordless else _content(content, role)}
    if calls:
        calls = _parsed(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: value for key, value in raw.items() if key not in _TRANSLATED and value is not None}


def _content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise BadRow('has no "content".')
    parts = content if isinstance(content, list) else [content]
    if parts and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts):
        return "".join(read_text(part.get("text"), 'has a part whose "text"') for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    for part in parts:
        if isinstance(part, dict) and part.get("type") not in (None, *_TEXT_PARTS):
            raise BadRow(f'has a "content" part of type {shown(part["type"])}, and only text can be trained on.')
    return read_text(content, 'has "content" that')


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f'has a tool call with no "name": {shown(call)}.')
    # OpenAI's files hold the arguments as a string of JSON. Templates take an object, and would quote a string again.
    arguments = _parsed(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise BadRow(f'has a tool call whose "arguments" are not a JSON object: {shown(arguments)}.')
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
