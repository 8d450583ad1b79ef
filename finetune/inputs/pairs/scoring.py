"""The texts that a reward model is asked to score, tokenised as they were in training."""

from collections.abc import Iterable
from typing import Any, TypeVar

from finetune.inputs.chat.records import BadRow, Chat
from finetune.inputs.chat.report import Findings, quoted
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, choose_template, input_separator
from finetune.inputs.pairs.encoding import PairEncoder
from finetune.inputs.pairs.shapes import completed_columns, pair_columns
from finetune.inputs.pairs.sides import BESIDE_ANSWERS, SideReader
from finetune.inputs.rows import Row
from finetune.inputs.tokenising.entries import present_fields

_Columns = TypeVar("_Columns", bound=tuple[str | None, ...])


class ScoredTextEncoder:
    """Reads a prompt with its completion, a chat, a text or a pair from a row.

    `tokenizer` is the one saved with the model. A `completion_column` with no prompt beside it holds complete texts or
    chats.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        *,
        prompt_column: str | None = None,
        completion_column: str | None = None,
        chosen_column: str | None = None,
        rejected_column: str | None = None,
    ) -> None:
        # Training saves the template that it used, so a model with none was never shown one.
        self._template = choose_template("model" if tokenizer.chat_template else "none", tokenizer)
        is_templated = self._template is not None and not tokenizer.init_kwargs.get(TRAINED_WITHOUT_TEMPLATE)
        self._reader = SideReader(
            templates_questions=is_templated,
            templates_texts=is_templated,
            scores_texts=True,
            input_separator=input_separator(self._template),
        )
        self._encoder = PairEncoder(tokenizer, self._template, max_length, scores_texts=True)
        self.max_length = max_length
        self._columns = completed_columns(prompt_column, completion_column)
        if not prompt_column and not completion_column:
            self._columns = [*self._columns, (None, "text")]
        self._pair_columns = [] if completion_column else pair_columns(prompt_column, chosen_column, rejected_column)

    @property
    def known_columns(self) -> set[str]:
        """For `Split.rows`."""
        return {*BESIDE_ANSWERS, *(name for names in (*self._columns, *self._pair_columns) for name in names if name)}

    def is_pair(self, row: Row) -> bool:
        return _first_present(self._pair_columns, present_fields(row)) is not None

    def encode(self, row: Row, findings: Findings | None = None) -> list[int]:
        """The row's token ids. Adds to `findings`, or raises BadRow, also if they are more than `max_length`."""
        fields = present_fields(row)
        if (columns := _first_present(self._columns, fields)) is None:
            raise BadRow(
                f"the columns {quoted(list(fields))} hold nothing to score, such as prompt/completion, messages or "
                "text."
            )
        (ids,) = self._encoded(fields, columns[0], columns[1:], set() if findings is None else findings)
        return ids

    def encode_pair(self, row: Row, findings: Findings) -> list[list[int]]:
        """Like `encode`, for the row's chosen text and its rejected one."""
        fields = present_fields(row)
        if (columns := _first_present(self._pair_columns, fields)) is None:
            filled = [name for name, value in fields.items() if value is not None]
            raise BadRow(f"the rows are scored as pairs, but its columns {quoted(filled)} do not hold both answers.")
        return self._encoded(fields, columns[0], columns[1:], findings)

    def _encoded(
        self, fields: dict[str, Any], prompt: str | None, answers: tuple[str, ...], findings: Findings
    ) -> list[list[int]]:
        sides = self._reader.read(fields, prompt, answers, findings)
        if isinstance(sides[0], Chat) and self._template is None:
            raise BadRow("it is a chat, but the model was trained on plain texts and has no chat template.")
        texts = [self._encoder.encode(side, findings).ids for side in sides]
        if max(map(len, texts)) > self.max_length:
            raise BadRow(
                f"it is longer than the limit of {self.max_length:,} tokens, and a text cannot be scored without its "
                "end. Raise --max_length, or shorten it."
            )
        return texts


def _first_present(candidates: Iterable[_Columns], fields: dict[str, Any]) -> _Columns | None:
    return next((names for names in candidates if all(fields.get(name) is not None for name in names if name)), None)
