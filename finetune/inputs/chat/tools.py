"""Tool definitions and tool calls, in OpenAI's format, which chat templates take."""

import json
import re
from typing import Any

from finetune.inputs.chat.masks import pop_mask
from finetune.inputs.chat.records import BadRow, Message
from finetune.inputs.chat.spellings import SPELLINGS, is_empty, translate
from finetune.inputs.chat.values import parsed, read_list, shown

_CALL_TAGS = re.compile(r"</tool_call>\s*<tool_call>")


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    """Tool definitions, from OpenAI's format or a list of bare functions. Any level of it may be a string of JSON."""
    tools = []
    for index, item in enumerate(read_list(value, where)):
        tool = parsed(item)
        function = parsed(tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f'tool {index + 1} of {where} has no "name".')
        wrapper = {"type": "function"} if function is tool else tool
        tools.append(wrapper | {"function": _with_schema(function, f"tool {index + 1} of {where}")})
    return tools or None


def read_call(raw: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The call, and the keys of it that were not read."""
    call = parsed(raw)
    known, rest = translate("call", call) if isinstance(call, dict) else ({}, {})
    if not is_empty(wrapped := parsed(known.get("wrapped"))):
        if not isinstance(wrapped, dict):
            raise BadRow(f'has a tool call that is not an object with "name" and "arguments": {shown(wrapped)}.')
        inner, inner_rest = translate("call", wrapped)
        # Where the call and its function both have a mask, the one that says not to train wins.
        masked = {key: value for key, value in rest.items() if pop_mask({key: value}) is False}
        known, rest = known | inner, rest | inner_rest | masked
    if not isinstance(known.get("name"), str) or not known["name"]:
        raise BadRow(f'has a tool call with no "name": {shown(call)}.')
    if "arguments" not in known:
        for key, value in rest.items():
            if value and isinstance(parsed(value), dict):
                raise BadRow(f'has a tool call with {shown(key)} but no "arguments". Rename the key if it holds them.')
    # OpenAI's files hold the arguments as a string of JSON. Templates take an object, and would quote a string again.
    arguments = parsed(known.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise BadRow(f'has a tool call whose "arguments" are not a JSON object: {shown(arguments)}.')
    identity = {"id": known["id"]} if "id" in known else {}
    return {**identity, "type": "function", "function": {"name": known["name"], "arguments": arguments}}, rest


def text_and_calls(content: Any) -> tuple[str, Any]:
    """Split a tool-call message into text and calls. LLaMA-Factory allows reasoning first, and tags round each call."""
    if not isinstance(content, str) or content.lstrip().startswith(("[", "{")):
        return "", content
    reasoning, closing, rest = content.partition("</think>")
    text, calls = (reasoning + closing, rest) if closing else ("", content)
    before_calls, opening, tagged = calls.partition("<tool_call>")
    if opening and not calls.lstrip().startswith(("[", "{")):
        return (text + before_calls).rstrip(), _CALL_TAGS.split(tagged.rstrip().removesuffix("</tool_call>"))
    return text, calls


def with_quoted_arguments(message: Message) -> Message:
    """The message with each tool call's arguments as a string of JSON, for the templates that take nothing else."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _with_schema(function: dict[str, Any], where: str) -> dict[str, Any]:
    """The function with its schema as an object under "parameters", as a server gives it to the template."""
    key = next((key for key in SPELLINGS["tool"]["parameters"] if function.get(key) is not None), None)
    if key is None:
        return function
    schema = parsed(function[key])
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        raise BadRow(f'{where} has "{key}" that are not valid JSON: {shown(schema)}.')
    if isinstance(schema, dict) and "properties" in schema:
        schema = schema | {"properties": parsed(schema["properties"])}
    # Templates write the keys in their order.
    renamed = {"parameters" if name == key else name: value for name, value in function.items()}
    return renamed | {"parameters": schema}
