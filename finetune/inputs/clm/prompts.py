"""Prompts for a language model, tokenised as they were in training."""

from collections.abc import Mapping
from typing import Any

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow, Chat, Completion, Message, shared_length
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, choose_template, input_separator, leading_ids
from finetune.inputs.chat.values import read_list
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.shapes import ChatShape, PairShape, candidate_shapes
from finetune.inputs.readers import FileSplit
from finetune.inputs.rows import column_key
from finetune.inputs.tokenising.prompt_files import Prompt, prompts_in
from finetune.inputs.tokenising.texts import tokenised_characters

# The readers of training data need a completion, so this one is added and then removed.
_EMPTY_COMPLETION: Message = {"role": "assistant", "content": ""}


class Prompter:
    """Raises `BadRow` for a prompt that the model cannot be given. `limit` is the model's number of positions."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        system: str | None,
        limit: int | None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        # Training falls back on a bundled template and saves it. A model with none was never shown one.
        is_plain = not tokenizer.chat_template or tokenizer.init_kwargs.get(TRAINED_WITHOUT_TEMPLATE)
        self.template = choose_template(chat_template or ("none" if is_plain else "model"), tokenizer, template_kwargs)
        self._tokenizer, self._limit = tokenizer, limit
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        if self._system and self.template is None:
            raise UsageError(
                "--system_prompt needs a chat template, and none is in use. Name one with --chat_template."
            )

    def of_text(self, text: str) -> list[int]:
        if self.template is not None:
            return self.of_chat([{"role": "user", "content": text}])
        ids, leading = self._ids(text), leading_ids(self._tokenizer)
        return self._checked_length(ids if ids[: len(leading)] == leading else leading + ids)

    def of_chat(
        self, messages: list[Message], tools: list[Any] | None = None, template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        if self.template is None:
            raise BadRow("a chat needs a template, and none is in use. Name one with --chat_template.")
        if messages[0]["role"] != "system":
            messages = self._system + messages
        template = self.template.with_kwargs(template_kwargs or {}, self._tokenizer)
        return self._checked_length(self._ids(template.render(self._tokenizer, messages, tools, prompt=True)))

    def _ids(self, text: str) -> list[int]:
        if len(text) > (limit := tokenised_characters(self._limit or 0)):
            raise BadRow(f"the prompt has {len(text):,} characters, and the limit is {limit:,}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"the prompt holds {text[error.start]!a}, which is not a character.") from None
        # Training tokenised each prompt with its completion, whose first word may take the space before it, or change
        # how line breaks pair up. What two such words leave in common is the prompt.
        texts = [text + word for word in ("the", "a")] if text[-1:].isspace() else [text]
        ids = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return ids[0][: shared_length(ids[0], ids[-1])]

    def _checked_length(self, ids: list[int]) -> list[int]:
        if not ids:
            raise BadRow("the prompt is empty.")
        if self._limit is not None and len(ids) >= self._limit:
            raise BadRow(f"the prompt has {len(ids):,} tokens, and the model takes {self._limit:,} in all.")
        return ids


def read_prompts(split: FileSplit, prompter: Prompter, *, column: str | None, skip_bad_rows: bool) -> list[Prompt]:
    """From a text file's lines, or from rows in any of the shapes that training takes, without their completions."""
    shapes = _shapes(prompter, column)
    known = {name for shape in shapes for name in (*shape.required, *shape.optional)}
    return prompts_in(split, known, lambda fields: _ids_of(fields, shapes, prompter), skip_bad_rows=skip_bad_rows)


def _shapes(prompter: Prompter, column: str | None) -> list[ChatShape | PairShape]:
    uses_template, separator = prompter.template is not None, input_separator(prompter.template)
    named = PairShape(column_key(column or "text"), "", uses_template, input_separator=separator)
    if column is not None:
        return [named]
    shapes = candidate_shapes(ClmDataOptions(), prompter.template, vocabulary_size=0)
    return [*(shape for shape in shapes if isinstance(shape, ChatShape | PairShape)), named]


def _ids_of(fields: Mapping[str, Any], shapes: list[ChatShape | PairShape], prompter: Prompter) -> list[int]:
    shape = next((shape for shape in shapes if fields.get(shape.required[0]) is not None), None)
    if shape is None:
        wanted = ", ".join(dict.fromkeys(f'"{shape.required[0]}"' for shape in shapes))
        raise BadRow(f"the row has no prompt under {wanted}. Name its column with --prompt_column.")
    if isinstance(shape, ChatShape):
        completed = [*read_list(fields[shape.column], f'"{shape.column}"'), _EMPTY_COMPLETION]
        (record,) = shape.read({**fields, shape.column: completed}, set())
    else:
        (record,) = shape.read({**fields, shape.completion: ""}, set())
    if isinstance(record, Completion):
        return prompter.of_text(record.prompt)
    assert isinstance(record, Chat)
    messages = list(record.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise BadRow("the prompt is empty.")
    return prompter.of_chat(messages, record.tools, record.template_kwargs)
