"""The columns that stand beside a prompt or a chat: context, history, a system prompt, tools and variables."""

from collections.abc import Mapping
from typing import Any

from finetune.inputs.chat.messages import Turn, read_turns
from finetune.inputs.chat.records import BadRow, Chat
from finetune.inputs.chat.report import Findings
from finetune.inputs.chat.spellings import COLUMNS
from finetune.inputs.chat.tools import read_tools
from finetune.inputs.chat.values import parsed, read_list, read_text, shown

Fields = Mapping[str, Any]


def filled_column(fields: Fields, meaning: str) -> str | None:
    """The first column of this meaning that holds something."""
    return next((column for column in COLUMNS[meaning] if fields.get(column)), None)


def read_chat(fields: Fields, turns: list[Turn]) -> Chat:
    """Add the system prompt, the tools and the template's variables, which stand in columns of their own."""
    if column := filled_column(fields, "system"):
        system = read_text(fields[column], f'"{column}"')
        if turns[0].role != "system":
            turns = [Turn.of("system", system), *turns]
        elif turns[0].message()["content"] != system:
            raise BadRow(f'"{column}" and the first message give different system prompts.')
    tools = None
    if column := filled_column(fields, "tools"):
        tools = read_tools(fields[column], f'"{column}"')
    kwargs = read_template_kwargs(fields)
    if own_tools := kwargs.pop("tools", None):
        tools = read_tools(own_tools, '"tools" in "chat_template_kwargs"')
    trained = [index for index, turn in enumerate(turns) if turn.is_trained]
    masked = {index: spans for index in trained if (spans := turns[index].masked())}
    return Chat([turn.message() for turn in turns], trained, tools, kwargs, masked)


def read_template_kwargs(fields: Fields) -> dict[str, Any]:
    if (column := filled_column(fields, "template_kwargs")) is None:
        return {}
    kwargs = parsed(fields[column])
    if not isinstance(kwargs, dict):
        raise BadRow(f'"{column}" must be an object, not {shown(kwargs)}.')
    return {str(name): value for name, value in kwargs.items() if value is not None}


def read_history(fields: Fields, findings: Findings) -> list[Turn]:
    """Alpaca's earlier rounds, as turns that are trained."""
    if (column := filled_column(fields, "history")) is None:
        return []
    rounds = read_list(fields[column], f'"{column}"')
    if all(isinstance(item, dict) for item in rounds):
        return read_turns(rounds, f'"{column}"', findings)
    turns = []
    for item in rounds:
        if not isinstance(item, list | tuple) or len(item) != 2:
            raise BadRow(f'"{column}" must hold [question, answer] pairs, not {shown(item)}.')
        for role, text in zip(("user", "assistant"), item, strict=True):
            turns.append(Turn.of(role, read_text(text, f'an item of "{column}"')))
    return turns


def with_context(prompt: str, fields: Fields, separator: str) -> str:
    """The prompt, and after it Alpaca's input."""
    contexts = [read_text(fields[column], f'"{column}"') for column in COLUMNS["context"] if column in fields]
    return separator.join(filter(None, [prompt, *filter(str.strip, contexts)]))


def check_no_context(fields: Fields, messages_column: str) -> None:
    if column := next((column for column in COLUMNS["context"] if column in fields), None):
        raise BadRow(f'"{column}" has no place to go, since "{messages_column}" is a list of messages.')
