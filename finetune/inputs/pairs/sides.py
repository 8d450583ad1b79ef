"""Telling a row's prompt from its answers, whether each is a text or messages, and wherever the prompt is written."""

import re
from dataclasses import dataclass
from typing import Any

from finetune.inputs.chat.columns import (
    Fields,
    check_no_context,
    read_chat,
    read_history,
    read_template_kwargs,
    with_context,
)
from finetune.inputs.chat.messages import Turn, is_message, read_turns, spelled_messages
from finetune.inputs.chat.records import BadRow, Completion, shared_length
from finetune.inputs.chat.report import Findings, RowNotice, unread
from finetune.inputs.chat.spellings import COLUMNS, is_empty
from finetune.inputs.chat.template import BLANK_LINE
from finetune.inputs.chat.values import parsed, read_text, shown
from finetune.inputs.pairs.records import Side
from finetune.inputs.rows import SPREADSHEET_ERRORS

_ONLY_IN_CHATS = (*COLUMNS["system"], *COLUMNS["tools"], *COLUMNS["history"])
BESIDE_ANSWERS = (*COLUMNS["context"], *_ONLY_IN_CHATS, *COLUMNS["template_kwargs"])
"""The columns that are read along with a prompt and its answers."""
# A prompt under one of these names is a user's message, and not a text for the model to continue.
_USER_MESSAGES = ("instruction", "question", "query", "input")
_OPENS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*['"](role|from|content|value)['"]""")

_Content = str | list[Turn]


@dataclass(frozen=True)
class SideReader:
    templates_questions: bool
    """Whether a prompt that is a text becomes a user's message, where its row's columns say that it is one."""
    templates_texts: bool
    """Whether it does so in any row."""
    scores_texts: bool
    """Whether a reward model reads each side as one text, so that it does not matter where the answer starts."""
    input_separator: str = BLANK_LINE

    def read(
        self, fields: Fields, prompt_column: str | None, answer_columns: tuple[str, ...], findings: Findings
    ) -> tuple[Side, ...]:
        """A side for each answer. With no prompt, the start that the answers share is the prompt."""
        beside = [column for column in BESIDE_ANSWERS if column != prompt_column and column not in answer_columns]
        others = {column: fields[column] for column in beside if not is_empty(fields.get(column))}
        prompt, answers = _read_cells(fields, prompt_column, answer_columns, findings)
        if isinstance(prompt, str):
            prompt = with_context(prompt, others, self.input_separator)
        elif prompt_column is not None:
            check_no_context(others, prompt_column)

        texts = [answer for answer in answers if isinstance(answer, str)]
        if SPREADSHEET_ERRORS.intersection([*texts, prompt] if isinstance(prompt, str) else texts):
            findings.add(RowNotice.SPREADSHEET_ERROR)
        if len(texts) == len(answers) and prompt is None:
            if others.keys() - COLUMNS["template_kwargs"]:
                raise BadRow(f'"{next(iter(others))}" has no place to go, since the row has no prompt of its own.')
            return self._joined(*_split_texts(texts), others, findings)
        if len(texts) == len(answers) and isinstance(prompt, str):
            # A column that only chats have decides even where it is empty, so that a table's rows are treated alike.
            is_question = prompt_column in _USER_MESSAGES or fields.keys() & _ONLY_IN_CHATS
            is_templated = self.templates_questions if is_question else self.templates_texts
            if not is_templated and not others.keys() & _ONLY_IN_CHATS:
                return self._joined(prompt, texts, others, findings)
            if not is_question:
                findings.add(RowNotice.TEMPLATED_TEXTS)

        turns = [[Turn.of("assistant", answer)] if isinstance(answer, str) else answer for answer in answers]
        chats, start = _split_chats(prompt, dict(zip(answer_columns, turns, strict=True)), findings)
        history, sides = read_history(others, findings), []
        for column, chat in zip(answer_columns, chats, strict=True):
            context, answer = history + chat[:start], chat[start:]
            self._check_turns(context, answer, column, findings)
            sides.append(read_chat(others, [turn.as_context() for turn in context] + answer))
        return tuple(sides)

    def _joined(self, prompt: str, answers: list[str], others: Fields, findings: Findings) -> tuple[Side, ...]:
        findings.update(unread(RowNotice.UNREAD_VARIABLE, read_template_kwargs(others)))
        # A reward model can also score one text that has no prompt.
        if not prompt.strip() and not (self.scores_texts and len(answers) == 1):
            findings.add(RowNotice.NO_PROMPT)
        if not all(map(str.strip, answers)):
            findings.add(RowNotice.EMPTY_ANSWER)
        return tuple(Completion(prompt, answer) for answer in answers)

    def _check_turns(self, context: list[Turn], answer: list[Turn], column: str, findings: Findings) -> None:
        if answer[-1].role != "assistant":
            raise BadRow(f'"{column}" ends with a {answer[-1].role} message, and an answer must be the assistant\'s.')
        if is_blank(answer[-1].message()):
            findings.add(RowNotice.EMPTY_ANSWER)
        if not any(turn.message()["content"].strip() for turn in context if turn.role != "system"):
            findings.add(RowNotice.NO_PROMPT)
        is_masked = not all(part.is_trained for turn in answer for part in turn.parts if part.value)
        if any(turn.is_marked_to_train for turn in context) or (is_masked and self.scores_texts):
            findings.add(RowNotice.UNUSED_MARK)
        if self.scores_texts:
            if answer[0].role != "assistant":
                findings.add(RowNotice.DIFFERENT_PROMPTS)
            return
        if answer[0].role != "assistant":
            raise BadRow(
                f'the answer in "{column}" would start with a {answer[0].role} message. The chats must be the same up '
                "to a message of the assistant's."
            )
        if is_masked:
            raise BadRow(f'"{column}" marks a part of its answer as not trained, but an answer counts as a whole.')
        if any(turn.role != "assistant" for turn in answer):
            findings.add(RowNotice.OTHER_TURNS_IN_ANSWER)


def is_blank(message: dict[str, Any]) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _read_cells(
    fields: Fields, prompt_column: str | None, answer_columns: tuple[str, ...], findings: Findings
) -> tuple[_Content | None, list[_Content]]:
    cells = [fields.get(column) for column in answer_columns]
    prompt = None if prompt_column is None else fields.get(prompt_column)
    prompt_messages, messages = _messages_in(prompt), [_messages_in(cell) for cell in cells]

    def content(column: str, value: Any) -> _Content:
        if isinstance(value, list) or column in COLUMNS["messages"]:
            if turns := read_turns(value, f'"{column}"', findings):
                return turns
            raise BadRow(f'"{column}" has no messages.')
        text = read_text(value, f'"{column}"')
        if (prompt_messages or any(messages)) and _OPENS_MESSAGES.match(text) and not _messages_in(text):
            raise BadRow(f'"{column}" starts like a list of messages, but is not a valid one: {shown(text)}.')
        return text

    # A table's cell spells messages as text. Beside plain texts, such a cell is an answer that only looks like them.
    if prompt_messages or all(messages):
        cells = [found or cell for found, cell in zip(messages, cells, strict=True)]
    else:
        cells = [[cell] if is_message(cell) else cell for cell in cells]
    answers = [content(column, cell) for column, cell in zip(answer_columns, cells, strict=True)]
    if prompt_column is None or (is_empty(prompt) and all(map(_has_prompt, answers))):
        return None, answers
    return content(prompt_column, prompt_messages or prompt), answers


def _messages_in(value: Any) -> list[Any] | None:
    value = parsed(value)
    return [value] if is_message(value) else spelled_messages(value)


def _has_prompt(answer: _Content) -> bool:
    return isinstance(answer, list) and answer[0].role != "assistant"


def _split_texts(texts: list[str]) -> tuple[str, list[str]]:
    """The shared start of complete texts, and the rest of each, divided where TRL's `extract_prompt` divides them."""
    if len(texts) == 1:
        return "", texts
    first, last = texts
    start, shortest = shared_length(first, last), min(len(first), len(last))
    # Each answer keeps a character, and the space before its first word.
    if start == shortest or first[:start].endswith(" "):
        start = max(start - 1, 0)
    return first[:start], [text[start:] for text in texts]


def _split_chats(
    prompt: _Content | None, answers: dict[str, list[Turn]], findings: Findings
) -> tuple[list[list[Turn]], int]:
    """Each complete chat, and the number of messages that are the prompt."""
    chats = list(answers.values())
    if isinstance(prompt, list):
        prompt = _without_answer(prompt, chats) or None
    if isinstance(prompt, str) and not all(map(_has_prompt, chats)):
        prompt = [Turn.of("user", prompt)]
    if isinstance(prompt, list):
        chats = [_after_prompt(prompt, turns, column) for column, turns in answers.items()]
        if all(len(chat) > len(prompt) and chat[len(prompt)].role == "assistant" for chat in chats):
            return chats, len(prompt)
    shared = shared_length(_messages(chats[0]), _messages(chats[-1]))
    start = min(shared, *(len(chat) - 1 for chat in chats))
    if isinstance(prompt, str) and not any(prompt.strip() in message["content"] for message in _messages(chats[0])):
        findings.add(RowNotice.UNUSED_PROMPT)
    return chats, start


def _without_answer(prompt: list[Turn], answers: list[list[Turn]]) -> list[Turn]:
    """A column such as "messages" may be there for supervised training, and so end with a copy of an answer."""
    for answer in answers:
        if _messages(prompt[-len(answer) :]) == _messages(answer):
            return prompt[: -len(answer)]
    return prompt


def _after_prompt(prompt: list[Turn], answer: list[Turn], column: str) -> list[Turn]:
    """The prompt and then the answer, which may repeat the prompt, with or without a system message."""
    system, asked = _split_system(prompt)
    own_system, rest = _split_system(answer)
    repeats_prompt = _messages(rest[: len(asked)]) == _messages(asked)
    if repeats_prompt and (not system or not own_system or _messages(system) == _messages(own_system)):
        return (own_system or system) + rest
    if own_system or answer[0].role == prompt[-1].role == "user":
        raise BadRow(f'"{column}" starts with a prompt that is not the row\'s prompt.')
    return prompt + answer


def _split_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    count = int(turns[0].role == "system")
    return turns[:count], turns[count:]


def _messages(turns: list[Turn]) -> list[dict[str, Any]]:
    return [turn.message() for turn in turns]
