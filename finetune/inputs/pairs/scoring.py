"""The texts that a reward model is asked to score, tokenised as they were in training."""

from typing import Any

from finetune.inputs.chat.records import BadRow, Chat
from finetune.inputs.chat.report import Findings, quoted
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, choose_template
from finetune.inputs.pairs.encoding import PairEncoder
from finetune.inputs.pairs.shapes import completed_columns
from finetune.inputs.pairs.sides import BESIDE_ANSWERS, SideReader
from finetune.inputs.rows import Row
from finetune.inputs.tokenising.entries import present_fields


class ScoredTextEncoder:
    """Reads a prompt with its completion, a chat or a text from a row. `tokenizer` is the one saved with the model.

    A `completion_column` with no prompt beside it holds complete texts or chats.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, *, prompt_column: str | None = None, completion_column: str | None = None
    ) -> None:
        # Training saves the template that it used, so a model with none was never shown one.
        self._template = choose_template("model" if tokenizer.chat_template else "none", tokenizer)
        templates_texts = self._template is not None and not tokenizer.init_kwargs.get(TRAINED_WITHOUT_TEMPLATE)
        self._reader = SideReader(templates_texts, templates_texts, scores_texts=True)
        self._encoder = PairEncoder(tokenizer, self._template, max_length, scores_texts=True)
        self._max_length = max_length
        self._columns = completed_columns(prompt_column, completion_column)
        if not prompt_column and not completion_column:
            self._columns = [*self._columns, (None, "text")]

    @property
    def known_columns(self) -> set[str]:
        """For `Split.rows`."""
        return {*BESIDE_ANSWERS, *(name for names in self._columns for name in names if name)}

    def encode(self, row: Row, findings: Findings | None = None) -> list[int]:
        """The row's token ids. Adds to `findings`, or raises BadRow, also if they are more than `max_length`."""
        fields, findings = present_fields(row), set() if findings is None else findings
        prompt, completion = self._columns_in(fields)
        (side,) = self._reader.read(fields, prompt, (completion,), findings)
        if isinstance(side, Chat) and self._template is None:
            raise BadRow("it is a chat, but the model was trained on plain texts and has no chat template.")
        ids = self._encoder.encode(side, findings).ids
        if len(ids) > self._max_length:
            raise BadRow(
                f"it is longer than the limit of {self._max_length:,} tokens, and a text cannot be scored without its "
                "end. Raise --max_length, or shorten it."
            )
        return ids

    def _columns_in(self, fields: dict[str, Any]) -> tuple[str | None, str]:
        for prompt, completion in self._columns:
            if all(fields.get(name) is not None for name in (prompt, completion) if name):
                return prompt, completion
        raise BadRow(
            f"the columns {quoted(list(fields))} hold nothing to score, such as prompt/completion, messages or text."
        )
