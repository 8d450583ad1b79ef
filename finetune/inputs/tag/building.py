"""Filling a cache table with the windows of a split's tagged texts."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from engines.objectives.tagging.entities import OUTSIDE
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.table import TableWriter, compact_dtype, text_cell
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings
from finetune.inputs.chat.values import shown
from finetune.inputs.readers import Split
from finetune.inputs.tag.cells import LabelledSpan
from finetune.inputs.tag.options import TagDataOptions
from finetune.inputs.tag.shapes import COLUMN_ADVICE, TagEntries, TaggedWords, TagNotice, TagRecord
from finetune.inputs.tag.words import WordEncoder, Words
from finetune.inputs.tokenising.building import Cells, EncodedRecord, TableBuilder

TAG_SEPARATOR = "\n"


class TagBuilder(TableBuilder[TagRecord]):
    """Tags are stored by name, since their numbers depend on the run's other data. The table counts each of them."""

    advice = COLUMN_ADVICE
    options: TagDataOptions

    def __init__(
        self, options: TagDataOptions, encoder: WordEncoder, given_names: Sequence[str], model_names: Sequence[str]
    ) -> None:
        super().__init__(options, encoder.max_length)
        self._encoder, self._names = encoder, (given_names, model_names)

    @property
    def key(self) -> Mapping[str, Any]:
        return {
            "job": "tag",
            "tokenizer": tokenizer_digest(self._encoder.tokenizer),
            "stride": self._encoder.stride,
            "columns": [self.options.text_column, self.options.label_column, self.options.task_name],
            "names": self._names,
        }

    @property
    def columns(self) -> Mapping[str, str]:
        ids, pieces = compact_dtype(len(self._encoder.tokenizer)), compact_dtype(self.max_length + 1)
        return {"ids": ids, "types": "<u1", "pieces": pieces, "tags": "<u1"}

    def entries(self, split: Split) -> TagEntries:
        self._entries = TagEntries(split, self.options, *self._names)
        return self._entries

    def build(self, split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        return super().build(split, writer, limit) | {"recorded_tags": list(self._entries.recorded_tags)}

    def characters_in(self, record: TagRecord) -> int:
        return sum(map(len, record.words)) if isinstance(record, TaggedWords) else len(record.text)

    def encode(self, record: TagRecord) -> EncodedRecord:
        findings: Findings = set()
        if isinstance(record, TaggedWords):
            words, tags = self._encoder.from_list(record.words) if record.words else None, record.tags
        else:
            words = self._encoder.from_text(record.text)
            tags = [] if words is None else _tags_of_spans(words, record.spans, findings)
        if words is None:
            return EncodedRecord([], {TagNotice.EMPTY})
        if words.has_unknown:
            findings.add(TagNotice.UNKNOWN_WORD)
        examples: list[Cells] = [
            {
                "ids": window.input_ids,
                # Nearly every tokenizer gives a single text no other type than 0.
                "types": window.token_type_ids if window.token_type_ids.any() else [],
                "pieces": window.pieces.ravel(),
                "tags": text_cell(TAG_SEPARATOR.join(tags[window.words])),
            }
            for window in self._encoder.windows(words)
        ]
        return EncodedRecord(examples, findings, Counter(tags))


def _tags_of_spans(words: Words, spans: Sequence[LabelledSpan], findings: Findings) -> list[str]:
    """Return each word's tag in IOB2. `spans` are in order."""
    (starts, ends), text = words.characters.T, words.text
    tags = [OUTSIDE] * len(starts)
    ranges = [(int(np.searchsorted(ends, s.start, "right")), int(np.searchsorted(starts, s.end))) for s in spans]
    for span, (first, stop) in zip(spans, ranges, strict=True):
        if first >= stop:
            raise BadRow(f"the span from {span.start} to {span.end} holds no word.")
        if starts[first] < span.start or ends[stop - 1] > span.end:
            findings.add(TagNotice.WIDENED)
        tags[first:stop] = [f"B-{span.label}", *[f"I-{span.label}"] * (stop - first - 1)]
    for (earlier, (_, stop)), (later, (first, _)) in itertools.pairwise(zip(spans, ranges, strict=True)):
        if first < stop:
            both = " and ".join(f"{shown(text[s.start : s.end])} ({s.start} to {s.end})" for s in (earlier, later))
            raise BadRow(f"the spans {both} share a word, which can have only one tag.")
    return tags
