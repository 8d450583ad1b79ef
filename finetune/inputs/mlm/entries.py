"""A split as a stream of documents, whichever of a causal language model's shapes it has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.records import Chat, Completion, Document, Formatted, Record
from finetune.inputs.chat.report import Findings
from finetune.inputs.clm.entries import ClmEntries
from finetune.inputs.clm.shapes import TextShape, candidate_shapes
from finetune.inputs.mlm.options import MlmDataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import Notices, Row
from finetune.inputs.tokenising.entries import Entry, Shape, recognise
from finetune.inputs.which_job import kind_of_row


class MlmEntries(ClmEntries):
    """Its records are documents, or ids that are already tokenised."""

    def __init__(self, split: Split, options: MlmDataOptions, vocabulary_size: int, notices: Notices | None) -> None:
        shapes = [_AsText(shape) for shape in candidate_shapes(options, None, vocabulary_size)]
        super().__init__(split, shapes, skip_bad_rows=options.skip_bad_rows, notices=notices)
        self._line_by_line = options.line_by_line
        self._guesses_column = not (options.text_column or options.messages_column or options.prompt_column)

    def _in_file(self, head: list[Row], items: Iterator[Row | Entry[Record]]) -> Iterator[Entry[Record]]:
        if self._line_by_line and any(row.continues for row in head):
            return super()._in_file([row._replace(continues=False) for row in head], _lines_with_text(items))
        return super()._in_file(head, items)

    def _shape_of(self, rows: list[Row]) -> Shape[Record]:
        """run_mlm.py falls back on the first column, which may hold ids. This takes the only one that has prose."""
        columns = {name for row in rows for name in row.fields}
        prose = {name for row in rows for name, value in row.fields.items() if isinstance(value, str) and " " in value}
        kind = kind_of_row(rows[0].fields)
        is_for_other_job = kind is not None and "classify" not in kind.jobs
        if self._guesses_column and len(prose) == 1 and not is_for_other_job and not recognise(self._shapes, columns):
            self._shapes = [*self._shapes, TextShape(*prose)]
        return super()._shape_of(rows)


@dataclass(frozen=True)
class _AsText:
    """Reads a chat or a pair as one document, with a line for each message. A masked LM predicts any part of it."""

    shape: Shape[Record]

    @property
    def name(self) -> str:
        return self.shape.name

    @property
    def required(self) -> tuple[str, ...]:
        return self.shape.required

    @property
    def optional(self) -> tuple[str, ...]:
        return self.shape.optional

    def read(self, fields: Fields, findings: Findings) -> Sequence[Record]:
        return list(map(_as_document, self.shape.read(fields, findings)))


def _as_document(record: Record) -> Record:
    match record:
        case Chat(messages):
            return Document("\n".join(message["content"] for message in messages if message["content"]))
        case Completion(prompt, completion):
            return Document(f"{prompt}\n{completion}")
        case Formatted(text):
            return Document(text)
    return record


def _lines_with_text(items: Iterator[Row | Entry[Record]]) -> Iterator[Row | Entry[Record]]:
    for item in items:
        if not isinstance(item, Row):
            yield item
        elif (line := item.fields["text"].rstrip("\r\n")).strip():
            yield Row({"text": line}, item.place)
