"""Filling a cache table from a split: fitting each row to `max_length`, and accounting for every one."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from engines.errors import UsageError
from finetune.inputs.cache.table import Chunk, TableWriter
from finetune.inputs.cache.workers import batched, batched_by_size, map_in_order, progress_bar
from finetune.inputs.chat.records import BadRow, Chat, Completion, Document, size_of
from finetune.inputs.chat.report import Report, RowNotice
from finetune.inputs.chat.template import Template
from finetune.inputs.clm.encoding import Encoded, RecordEncoder
from finetune.inputs.clm.entries import COLUMN_ADVICE, ClmEntries
from finetune.inputs.clm.fitting import Fitted, Fitter
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.shapes import candidate_shapes
from finetune.inputs.mixing import FileTally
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
        self._tally = FileTally(split)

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
                writer.append(Chunk.of([example.cells() for example in batch], columns))
                bar.update(len(batch))
                for example in batch:
                    self._tally.add(example.entry)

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
            "is_plain_text": self._kinds == {Document},
            "stop_ids": sorted(self._stop_ids),
            "examples_by_file": self._tally.counts(),
        }

    def _examples(self, results: Iterable[tuple[Place | str, Encoded | BadRow]]) -> Iterator[Fitted[Place | str]]:
        fitter = Fitter[Place | str](self._options, self._max_length)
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
            examples, notices = fitter.add(place, result)
            self._report.add(notices, place)
            yield from examples
        yield from fitter.finish()
