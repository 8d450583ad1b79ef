"""The shapes of tagged data, and a split as a stream of its records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.errors import UsageError
from finetune.inputs.chat.columns import Fields
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings, Notice
from finetune.inputs.chat.values import parsed, read_text
from finetune.inputs.readers import Split
from finetune.inputs.rows import Row, column_key, counted
from finetune.inputs.tag.cells import LabelledSpan, holds_spans, read_spans, read_tags, read_words
from finetune.inputs.tag.options import TagDataOptions
from finetune.inputs.tokenising.entries import Entries, Shape, present_fields, recognise
from finetune.inputs.which_job import SPAN_COLUMNS, TAG_COLUMNS, WORD_COLUMNS, other_job_advice

TEXT_COLUMNS = ("text", "sentence")
COLUMN_ADVICE = "Name the columns with --text_column and --label_column, or for a CoNLL file with --column_names."

_TASK_COLUMNS = {"pos": ("upos",)}


class TagNotice(Notice):
    EMPTY = "there is no word, so the row is left out", ""
    NO_SPANS = "the spans are missing, so the text is taken to have no entity", ""
    WIDENED = (
        "a span starts or ends inside a word, and is widened to the whole word",
        "Check that its end is exclusive.",
    )
    UNKNOWN_WORD = "a word gives no token of its own, so the model reads it as an unknown one", ""


class TaggedWords(NamedTuple):
    words: list[str]
    tags: list[str]


class TextWithSpans(NamedTuple):
    text: str
    spans: list[LabelledSpan]


TagRecord = TaggedWords | TextWithSpans


@dataclass(frozen=True)
class Tagged:
    """Two columns. What the second one holds says whether the first has words or a text."""

    text: str
    label: str
    names: tuple[str, ...]
    """The names of labels that are numbers."""
    name = "tagged text"
    optional = ()

    @property
    def required(self) -> tuple[str, ...]:
        return self.text, self.label

    def read(self, fields: Fields, findings: Findings) -> list[TagRecord]:
        text, labels = fields.get(self.text), parsed(fields.get(self.label))
        if labels in (None, "") and self.label in SPAN_COLUMNS:
            # Prodigy leaves the key out.
            findings.add(TagNotice.NO_SPANS)
            labels = []
        if holds_spans(labels) or (labels == [] and isinstance(text, str) and self.text not in WORD_COLUMNS):
            text = read_text(text, f'"{self.text}", which the spans count the characters of,')
            is_from_table = isinstance(fields.get(self.label), str)
            if is_from_table and "\n" in text and "\r" not in text and not self._fits(text, labels):
                # A table's cell is read with LF for CRLF, while its offsets may count both characters.
                with_returns = text.replace("\n", "\r\n")
                text = with_returns if self._fits(with_returns, labels) else text
            return [TextWithSpans(text, read_spans(labels, self.label, text, self.names))]
        words, tags = read_words(text, self.text), read_tags(labels, self.label, self.names)
        if len(words) != len(tags):
            raise BadRow(
                f'"{self.text}" has {counted(len(words), "word")}, but "{self.label}" has {counted(len(tags), "tag")}.'
            )
        return [TaggedWords(words, tags)]

    def _fits(self, text: str, labels: object) -> bool:
        """Whether the spans are valid for this text, and none of them cuts a word."""
        try:
            spans = read_spans(labels, self.label, text, self.names)
        except BadRow:
            return False
        edges = (edge for span in spans for edge in (span.start, span.end) if 0 < edge < len(text))
        return not any(text[edge - 1 : edge + 1].isalnum() for edge in edges)


class TagEntries(Entries[TagRecord]):
    """`given_names` name numbers ahead of the data's own names, and `model_names` where it has none."""

    jobs = ("tag",)

    def __init__(
        self, split: Split, options: TagDataOptions, given_names: Sequence[str], model_names: Sequence[str]
    ) -> None:
        recorded = split.class_names()
        texts = [column_key(options.text_column)] if options.text_column else [*WORD_COLUMNS, *TEXT_COLUMNS]
        shapes = [
            Tagged(text, label, tuple(given_names or _recorded_names(recorded, label) or model_names))
            for label in _label_columns(options)
            for text in texts
            if options.text_column or not (text in WORD_COLUMNS and label in SPAN_COLUMNS)
        ]
        super().__init__(split, shapes, skip_bad_rows=options.skip_bad_rows)
        self._recorded = recorded
        self.recorded_tags: Sequence[str] = ()
        """The tags that the data lists, as a `ClassLabel` does. It is set once the shape is known."""

    def _unknown_shape(self, columns: list[str]) -> str:
        return (
            "are not a known shape, such as tokens/ner_tags or text/spans. Name them with --text_column and "
            "--label_column. For a file with a word and its tag on each line, pass --file_format conll."
        )

    def _shape_of(self, rows: list[Row]) -> Shape[TagRecord]:
        likely = recognise(self._shapes, {name for row in rows for name in row.fields})
        # A classifier's data has the same columns as some exports of spans.
        advice = other_job_advice(rows, self.jobs)
        if likely and advice and not any(_is_tagged(likely, row) for row in rows):
            label = likely.required[1]
            raise UsageError(f'{rows[0].place.source}: "{label}" has neither spans nor a tag for each word.{advice}')
        if likely and len(rows) > 1 and all(_is_one_word(likely, row) for row in rows):
            raise UsageError(
                f"{rows[0].place.source} has one word in each row, so the model would see no word's context. Give each "
                "sentence one row, with a list of words and a list of tags. Or put an empty row after each sentence, "
                "and pass --file_format conll, with --delimiter , for CSV."
            )
        shape = super()._shape_of(rows)
        self.recorded_tags = self._recorded.get(shape.required[1], ())
        return shape


def _label_columns(options: TagDataOptions) -> list[str]:
    if options.label_column:
        return [column_key(options.label_column)]
    task = column_key(options.task_name)
    own = [f"{task}_tags", task, *_TASK_COLUMNS.get(task, ())]
    # Another task's tags are never taken in the place of those that were asked for by name.
    others = (*TAG_COLUMNS, *SPAN_COLUMNS, "label") if task == "ner" else ("tags", "labels")
    return list(dict.fromkeys([*own, *others]))


def _recorded_names(recorded: Mapping[str, Sequence[str]], column: str) -> Sequence[str]:
    """Those of a column of tags, or of the labels in a column of spans."""
    return next((names for key, names in recorded.items() if column in (key, key.partition(".")[0])), ())


def _is_one_word(shape: Shape[TagRecord], row: Row) -> bool:
    text, labels = (parsed(row.fields.get(column)) for column in shape.required)
    has_lists = any(isinstance(cell, list | dict) for cell in (text, labels))
    return not has_lists and labels not in (None, "") and len(str(text).split()) <= 1


def _is_tagged(shape: Shape[TagRecord], row: Row) -> bool:
    fields = present_fields(row)
    text, labels = fields.get(shape.required[0]), parsed(fields.get(shape.required[1]))
    labels = labels.split() if isinstance(labels, str) else labels
    words = text.split() if isinstance(text, str) else text
    return holds_spans(labels) or (
        isinstance(labels, list) and isinstance(words, list) and len(labels) == len(words) > 1
    )
