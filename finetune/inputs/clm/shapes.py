"""Recognising a data set's shape from its columns, and reading a row of that shape."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from finetune.inputs.clm.messages import read_list, read_messages, read_text, read_tools, shown, spelled_messages
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.records import BadRow, Chat, Completion, Document, Message, Record, Tokens, spans_of
from finetune.inputs.clm.template import Template
from finetune.inputs.rows import column_key

Fields = Mapping[str, Any]

_MESSAGES = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("prompt", "response"),
    ("query", "response"),
    ("input", "output"),
)
_CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_MASKS = ("completion_mask", "assistant_masks")
_IGNORED_LABEL = -100


class Shape(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def required(self) -> tuple[str, ...]:
        """The columns by which the shape is recognised."""

    @property
    def optional(self) -> tuple[str, ...]:
        """The columns that are also read, where a row has them."""

    def read(self, fields: Fields) -> Record:
        """Raises BadRow."""


@dataclass(frozen=True)
class TextShape:
    column: str
    name = "plain text"
    optional = ()

    @property
    def required(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, fields: Fields) -> Document:
        return Document(read_text(fields.get(self.column), f'"{self.column}"'))


@dataclass(frozen=True)
class ChatShape:
    column: str
    name = "chat"
    optional = (*_SYSTEM, *_TOOLS)

    @property
    def required(self) -> tuple[str, ...]:
        return (self.column,)

    def read(self, fields: Fields) -> Chat:
        messages, trained = _with_answer(fields.get(self.column), self.column)
        return _chat(fields, messages, trained)


@dataclass(frozen=True)
class PairShape:
    """A prompt and its answer, each as text or as messages. Alpaca is this with a context and a history."""

    prompt: str
    answer: str
    uses_template: bool

    @property
    def name(self) -> str:
        return "Alpaca" if self.prompt == "instruction" else f"{self.prompt}/{self.answer}"

    @property
    def required(self) -> tuple[str, ...]:
        return self.prompt, self.answer

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple(column for column in (*_CONTEXT, *_SYSTEM, *_TOOLS, "history") if column not in self.required)

    def read(self, fields: Fields) -> Chat | Completion:
        prompt, answer = fields.get(self.prompt), fields.get(self.answer)
        if isinstance(prompt, str) and (spelled := spelled_messages(prompt)):
            prompt, answer = spelled, spelled_messages(answer) or answer
        others = {column: fields[column] for column in self.optional if fields.get(column) not in (None, "", [])}
        messages, trained = _history(others.get("history"))
        if isinstance(prompt, list):
            if column := next((column for column in _CONTEXT if column in others), None):
                raise BadRow(f'"{column}" has no place to go, since "{self.prompt}" is a list of messages.')
            messages += read_messages(prompt, f'"{self.prompt}"')[0]
        else:
            contexts = [read_text(others[column], f'"{column}"') for column in _CONTEXT if column in others]
            question = "\n\n".join(filter(None, [read_text(prompt, f'"{self.prompt}"'), *filter(str.strip, contexts)]))
            if not (self.uses_template or isinstance(answer, list) or others.keys() - _CONTEXT):
                return Completion(question, read_text(answer, f'"{self.answer}"'))
            messages.append({"role": "user", "content": question})
        if isinstance(answer, list):
            answers, chosen = _with_answer(answer, self.answer)
        else:
            answers, chosen = [{"role": "assistant", "content": read_text(answer, f'"{self.answer}"')}], [0]
        return _chat(others, messages + answers, trained + [len(messages) + index for index in chosen])


@dataclass(frozen=True)
class TokensShape:
    vocabulary_size: int
    name = "already tokenised"
    required = ("input_ids",)
    optional = ("labels", "attention_mask", *_MASKS)

    def read(self, fields: Fields) -> Tokens:
        ids = _integers(fields.get("input_ids"), "input_ids")
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
            stray = next(token for token in ids if not 0 <= token < self.vocabulary_size)
            raise BadRow(f'"input_ids" holds {stray}, but this tokenizer\'s ids end at {self.vocabulary_size - 1}.')
        given = {name: _integers(fields[name], name) for name in self.optional if fields.get(name) is not None}
        for name, values in given.items():
            if len(values) != len(ids):
                raise BadRow(f'"{name}" has {len(values)} items, and "input_ids" has {len(ids)}.')

        labels, attended = given.get("labels", ids), given.get("attention_mask")
        kept = [index for index in range(len(ids)) if attended is None or attended[index]]
        if any(labels[index] not in (_IGNORED_LABEL, ids[index]) for index in kept):
            raise BadRow('"labels" must repeat "input_ids", unshifted, with -100 where a token is not trained.')
        masks = [given[name] for name in _MASKS if name in given]
        trained = (labels[index] != _IGNORED_LABEL and all(mask[index] for mask in masks) for index in kept)
        return Tokens([ids[index] for index in kept], spans_of(trained))


def candidate_shapes(options: ClmDataOptions, template: Template | None, vocabulary_size: int) -> list[Shape]:
    """The shapes that the flags allow. Where a row fits several, the earliest is meant."""
    if options.text_column:
        return [TextShape(column_key(options.text_column))]
    if options.messages_column:
        return [ChatShape(column_key(options.messages_column))]
    if options.prompt_column and options.completion_column:
        return [_pair(column_key(options.prompt_column), column_key(options.completion_column), template)]
    return [
        TokensShape(vocabulary_size),
        *map(ChatShape, _MESSAGES),
        *(_pair(*pair, template) for pair in _PAIRS),
        TextShape("text"),
    ]


def recognise(shapes: list[Shape], columns: Collection[str]) -> Shape | None:
    return next((shape for shape in shapes if all(column in columns for column in shape.required)), None)


def _pair(prompt: str, answer: str, template: Template | None) -> PairShape:
    # With no template of the model's or the user's, what is called a completion is taken to continue its prompt.
    is_joined = template is None or (template.is_fallback and answer == "completion")
    return PairShape(prompt, answer, uses_template=not is_joined)


def _with_answer(value: Any, column: str) -> tuple[list[Message], list[int]]:
    messages, trained = read_messages(value, f'"{column}"')
    if not trained and all(message["role"] != "assistant" for message in messages):
        raise BadRow(f'"{column}" has no assistant turn, so there is nothing to learn from.')
    return messages, trained


def _chat(fields: Fields, messages: list[Message], trained: list[int]) -> Chat:
    """Add the system prompt and the tools that stand in columns of their own."""
    if column := next((column for column in _SYSTEM if fields.get(column)), None):
        system = {"role": "system", "content": read_text(fields[column], f'"{column}"')}
        if messages[0]["role"] != "system":
            messages, trained = [system, *messages], [index + 1 for index in trained]
        elif messages[0]["content"] != system["content"]:
            raise BadRow(f'"{column}" and the first message give different system prompts.')
    column = next((column for column in _TOOLS if fields.get(column)), None)
    return Chat(messages, trained, read_tools(fields[column], f'"{column}"') if column else None)


def _history(value: Any) -> tuple[list[Message], list[int]]:
    """Alpaca's earlier rounds, whose answers are trained like the last."""
    if value is None:
        return [], []
    rounds = read_list(value, '"history"')
    if all(isinstance(item, dict) for item in rounds):
        return read_messages(rounds, '"history"')
    messages = []
    for item in rounds:
        if not isinstance(item, list | tuple) or len(item) != 2:
            raise BadRow(f'"history" must hold [question, answer] pairs, not {shown(item)}.')
        for role, text in zip(("user", "assistant"), item, strict=True):
            messages.append({"role": role, "content": read_text(text, 'an item of "history"')})
    return messages, list(range(1, len(messages), 2))


def _integers(value: Any, column: str) -> list[int]:
    values = read_list(value, f'"{column}"')
    if not set(map(type, values)) <= {int, bool}:
        raise BadRow(f'"{column}" must be a list of whole numbers, not {shown(value)}.')
    return values
