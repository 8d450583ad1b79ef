"""The training, validation and test windows of the question answering job, as tables in the cache."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from engines.objectives.question_answering.answers import Question
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.table import cell_text, compact_dtype, text_cell
from finetune.inputs.chat.report import Findings
from finetune.inputs.qa.encoding import Positions, WindowEncoder, as_example
from finetune.inputs.qa.options import QaDataOptions, WindowSizes
from finetune.inputs.qa.shapes import COLUMN_ADVICE, QuestionEntries, QuestionRecord
from finetune.inputs.readers import Split
from finetune.inputs.tokenising.building import EncodedRecord, TableBuilder
from finetune.inputs.tokenising.hold_out import row_bounds
from finetune.inputs.tokenising.splits import SplitLoader, TableDataset


class QaDataset(TableDataset):
    """An example is one window. A question's context and answers are stored once, with its first window."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids, token_types, positions = (self.table.cell(column, index) for column in ("ids", "token_types", "positions"))
        return as_example(ids, token_types, Positions(*positions.tolist()))

    @functools.cached_property
    def question_bounds(self) -> np.ndarray:
        """The index of each question's first window, and then the number of windows."""
        return row_bounds(self.table)

    def questions(self) -> list[Question]:
        cell = self.table.cell
        return [
            Question(
                cell_text(cell("context", first)),
                [cell("offsets", index).reshape(-1, 2) for index in range(first, stop)],
                *json.loads(cell_text(cell("references_and_id", first))),
            )
            for first, stop in itertools.pairwise(self.question_bounds.tolist())
        ]

    def answer_lengths(self) -> np.ndarray:
        """The tokens of each question's trained answer; 0 if it is unanswerable."""
        positions = Positions(*self.table.values("positions").astype(np.int64).reshape(len(self), -1).T)
        has_answer = positions.answer_first != positions.null
        lengths = np.where(has_answer, positions.answer_last - positions.answer_first + 1, 0)
        return np.maximum.reduceat(lengths, self.question_bounds[:-1])


class QaTableBuilder(TableBuilder[QuestionRecord]):
    advice = f"{COLUMN_ADVICE} An offset counts characters from 0, not bytes or words."
    options: QaDataOptions

    def __init__(self, options: QaDataOptions, encoder: WindowEncoder) -> None:
        super().__init__(options, encoder.sizes.max_length)
        self._encoder = encoder

    @property
    def key(self) -> dict[str, Any]:
        encoder, options = self._encoder, self.options
        return {
            "job": "qa",
            "tokenizer": [tokenizer_digest(encoder.tokenizer), encoder.has_token_types, encoder.is_context_first],
            "doc_stride": encoder.sizes.doc_stride,
            "columns": [options.question_column, options.context_column, options.answer_column],
        }

    @property
    def columns(self) -> dict[str, str]:
        return {
            "ids": compact_dtype(len(self._encoder.tokenizer)),
            "positions": compact_dtype(self.max_length + 1),
            "offsets": "<u4",
            **dict.fromkeys(("token_types", "context", "references_and_id"), "<u1"),
        }

    def entries(self, split: Split) -> QuestionEntries:
        return QuestionEntries(split, self.options)

    def characters_in(self, record: QuestionRecord) -> int:
        return len(record.question) + len(record.context)

    def encode(self, record: QuestionRecord) -> EncodedRecord:
        findings: Findings = set()
        windows = self._encoder.encode(record, findings)
        rows = [
            {**window._asdict(), "offsets": window.offsets.ravel(), "context": [], "references_and_id": []}
            for window in windows
        ]
        references_and_id = json.dumps([record.references, record.id])
        rows[0] |= {"context": text_cell(record.context), "references_and_id": text_cell(references_and_id)}
        return EncodedRecord(rows, findings, {"unanswerable": int(not record.references)})


def qa_loader(
    options: QaDataOptions, tokenizer: Any, sizes: WindowSizes, cache_dir: str | None
) -> SplitLoader[QaDataOptions, QaDataset]:
    encoder = WindowEncoder(tokenizer, sizes)
    return SplitLoader(options, lambda own: QaTableBuilder(own, encoder).tables(), QaDataset, cache_dir)
