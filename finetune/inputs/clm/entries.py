"""A split as a stream of a causal language model's records."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.inputs.chat.records import Document, Pretokenised, Record
from finetune.inputs.chat.report import RowNotice
from finetune.inputs.chat.spellings import ANSWER_PAIRS
from finetune.inputs.clm.shapes import is_read, is_rejected
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.inputs.rows import (
    Row,
)
from finetune.inputs.tokenising.entries import Entries, Entry, Shape

_PIECE_CHARACTERS = 100_000
# Text further than this from a boundary between pieces has no effect on the tokens at the boundary.
_CONTEXT_CHARACTERS = 1_000
_END_OF_WORD = re.compile(r"(?<=\w)\s")

COLUMN_ADVICE = (
    "Name the columns to train on with --text_column, with --messages_column, or with --prompt_column and "
    "--completion_column."
)


class ClmEntries(Entries[Record]):
    """Long documents come in pieces, and the rows that KTO's label rejects come empty."""

    jobs = ("clm", "mlm", "dpo")

    def _in_file(self, head: list[Row], items: Iterator[Row | Entry[Record]]) -> Iterator[Entry[Record]]:
        if not any(row.continues for row in head):
            return super()._in_file(head, items)
        self._shape_of(head)
        return _pieces(items)

    def _entries(self, row: Row, shape: Shape[Record]) -> Iterator[Entry[Record]]:
        if is_rejected(shape, row.fields):
            yield Entry(row.place, Pretokenised([], []), [RowNotice.REJECTED])
            return
        for entry in super()._entries(row, shape):
            if isinstance(entry.record, Document) and len(entry.record.text) > MAX_TOKENISED_CHARACTERS:
                first, *others = _split_document(entry.record.text)
                yield Entry(row.place, first, entry.findings)
                yield from (Entry(row.place, piece) for piece in others)
            else:
                yield entry

    def _is_read(self, shape: Shape[Record], column: str, value: Any) -> bool:
        return is_read(shape, column, value)

    def _unknown_shape(self, columns: list[str]) -> str:
        for chosen, rejected in ANSWER_PAIRS:
            if chosen in columns and rejected in columns:
                return (
                    "hold preference pairs, which are for `finetune dpo` and `finetune reward`. To train on the "
                    f"preferred answers alone, pass --prompt_column with --completion_column {chosen}, or "
                    f"--messages_column {chosen} if they are complete chats."
                )
        return (
            "are not a known shape, such as text, messages, prompt/completion, question/answer or instruction/output. "
            f"{COLUMN_ADVICE}"
        )


def _split_document(text: str) -> Iterator[Document]:
    """A long document in pieces. Where they can, they end with a word, across which no tokenizer looks."""
    if text.isspace():
        yield Document("")
        return
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if found := _END_OF_WORD.search(text, end, end + _PIECE_CHARACTERS):
            end = found.start()
        if end + _CONTEXT_CHARACTERS >= len(text):
            end = len(text)
        before, after = text[max(start - _CONTEXT_CHARACTERS, 0) : start], text[end : end + _CONTEXT_CHARACTERS]
        yield Document(text[start:end], before, after)
        start = end


def _pieces(lines: Iterable[Row | Entry[Record]]) -> Iterator[Entry[Record]]:
    """A plain-text file as one document, in pieces that can be tokenised apart and in bounded memory."""
    before, lines_held, size, boundary, place = "", list[str](), 0, 0, None
    for line in lines:
        if isinstance(line, Entry):
            yield line
            continue
        place = place or line.place
        lines_held.append(line.fields["text"])
        size += len(lines_held[-1])
        if not boundary and size >= _PIECE_CHARACTERS:
            boundary = size
        if not line.continues:
            yield Entry(place, Document("".join(lines_held), before))
            before, lines_held, size, boundary, place = "", [], 0, 0, None
        elif boundary and size >= boundary + _CONTEXT_CHARACTERS:
            text = "".join(lines_held)
            yield Entry(place, Document(text[:boundary], before, text[boundary : boundary + _CONTEXT_CHARACTERS]))
            before, lines_held, size, boundary = (
                text[boundary - _CONTEXT_CHARACTERS : boundary],
                [text[boundary:]],
                size - boundary,
                0,
            )
