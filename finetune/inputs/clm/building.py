"""Filling a cache table from a split: fitting each row to `max_length`, and accounting for every one."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from engines.errors import UsageError
from finetune.inputs.cache.table import Chunk, TableWriter
from finetune.inputs.cache.workers import batched, batched_by_size, map_in_order, progress_bar
from finetune.inputs.chat.records import BadRow, Chat, Completion, Document, Pretokenised, size_of
from finetune.inputs.chat.report import Report, RowNotice
from finetune.inputs.chat.template import Template
from finetune.inputs.clm.encoding import Encoded, RecordEncoder
from finetune.inputs.clm.entries import COLUMN_ADVICE, ClmEntries
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.shapes import candidate_shapes
from finetune.inputs.readers import Split
from finetune.inputs.rows import Place, RowErrors
from finetune.inputs.tokenising.texts import BATCH_CHARACTERS, BATCH_ROWS

logger = logging.getLogger(__name__)

_ADVICE = f"{COLUMN_ADVICE} Name another template with --chat_template, or correct what writes the file."


class ClmTableBuilder:
    """Tokenises one split into one table."""

    def __init__(
        self, split: Split, options: ClmDataOptions, tokenizer: Any, template: Template | None, max_length: int
    ) -> None:
        self._split = split
        self._options = options
        self._tokenizer = tokenizer
        self._template = template
        self._max_length = max_length
        self._errors = RowErrors(options.skip_bad_rows, advice=_ADVICE)
        self._report = Report(max_length)
        self._kinds: set[type] = set()
        self._stop_ids: set[int] = set()
        self._pending_ids: list[int] = []

    def build(self, writer: TableWriter, columns: dict[str, str], limit: int | None) -> dict[str, Any]:
        """Write the first `limit` examples, and return the table's notes."""
        shapes = candidate_shapes(self._options, self._template, len(self._tokenizer))
        entries = ClmEntries(self._split, shapes, skip_bad_rows=self._options.skip_bad_rows)
        encoder = RecordEncoder(self._tokenizer, self._template, self._max_length)
        work = batched_by_size(entries, BATCH_ROWS, lambda entry: size_of(entry.record), BATCH_CHARACTERS)
        batches = map_in_order(encoder, work, self._options.preprocessing_num_workers)
        with closing(batches), progress_bar(f"Tokenising {self._split.name}") as bar:
            examples = itertools.islice(self._examples(itertools.chain.from_iterable(batches)), limit)
            for batch in batched(examples, BATCH_ROWS):
                rows = [{"ids": tokens.ids, "trained": list(itertools.chain(*tokens.trained))} for tokens in batch]
                writer.append(Chunk.of(rows, columns))
                bar.update(len(batch))

        self._errors.finish()
        if not writer.rows:
            causes = self._report.lines() or ["Every row is bad."]
            raise UsageError("\n  ".join([f"{self._split.name} has no row with a token to train on:", *causes]))
        for line in self._report.lines():
            logger.warning("%s", line)
        if Completion in self._kinds:
            logger.info(
                "%s: each prompt is joined directly to its completion, with no chat template.", self._split.name
            )
        return {
            "shapes": entries.shape_names,
            "rows": self._report.rows,
            "truncated": self._report.counts[RowNotice.TRUNCATED] + self._report.counts[RowNotice.COMPLETION_TRUNCATED],
            "uses_template": Chat in self._kinds,
            "stop_ids": sorted(self._stop_ids),
        }

    def _examples(self, results: Iterable[tuple[Place | str, Encoded | BadRow]]) -> Iterator[Pretokenised]:
        is_new_row = True
        for place, result in results:
            if isinstance(result, BadRow):
                self._errors.add(place, str(result))
                continue
            self._errors.add_good(place)
            if is_new_row:
                self._report.rows += 1
            is_new_row = not result.continues
            # Masks are reported only where they are overridden.
            unreported = set() if self._options.train_on_prompt else {RowNotice.MASKED}
            self._report.add(set(result.findings) - unreported, place)
            if RowNotice.REJECTED in result.findings:
                continue
            self._kinds.add(result.kind)
            self._stop_ids.update(result.stop_ids)
            if result.kind is Document and len(self._pending_ids) + len(result.ids) > 1:
                yield from self._blocks(result)
            elif tokens := self._fitted(result, place):
                yield tokens

    def _fitted(self, row: Encoded, place: Place | str) -> Pretokenised | None:
        """The row's first `max_length` tokens, or None if no target is among them."""
        spans = [(0, len(row.ids))] if self._options.train_on_prompt and row.trained else row.trained
        # Nothing comes before the first token to predict it from.
        spans = [(max(start, 1), end) for start, end in spans if end > max(start, 1)]
        kept = [(start, min(end, self._max_length)) for start, end in spans if start < self._max_length]
        if not kept:
            self._report.add([RowNotice.COMPLETION_TRUNCATED if spans else RowNotice.NO_TARGET], place)
            return None
        if len(row.ids) > self._max_length:
            self._report.add([RowNotice.TRUNCATED], place)
        return Pretokenised(row.ids[: self._max_length], kept)

    def _blocks(self, piece: Encoded) -> Iterator[Pretokenised]:
        """Split a document into blocks. Its end is held back until the rest has come."""
        ids, start = self._pending_ids + piece.ids, 0
        while (left := len(ids) - start) > (self._max_length + 1 if piece.continues else 1):
            # A block of one token has no target, so the last block never gets the EOS alone.
            size = max(self._max_length - 1, 2) if left == self._max_length + 1 else min(left, self._max_length)
            yield Pretokenised(ids[start : start + size], [(1, size)])
            start += size
        self._pending_ids = ids[start:] if piece.continues else []
        if not piece.continues and start < len(ids):
            # Only blocks of two cannot spare a token, so here the last one is repeated.
            yield Pretokenised(ids[-2:], [(1, 2)])
