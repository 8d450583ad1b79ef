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
from finetune.inputs.chat.report import RowNotice
from finetune.inputs.clm.encoding import Encoded
from finetune.inputs.clm.fitting import Fitted
from finetune.inputs.clm.preprocessing import Preprocessor
from finetune.inputs.mixing import FileTally, file_of, parts_by_file
from finetune.inputs.readers import Split
from finetune.inputs.rows import Place, RowErrors
from finetune.inputs.tokenising.texts import BATCH_CHARACTERS, BATCH_ROWS

logger = logging.getLogger(__name__)


class ClmTableBuilder:
    """Tokenises one split into one table."""

    def __init__(self, split: Split, preprocessor: Preprocessor[Any]) -> None:
        self._split = split
        self._preprocessor = preprocessor
        self._errors = RowErrors(preprocessor.options.skip_bad_rows, advice=preprocessor.advice)
        self._fitter = preprocessor.fitter()
        self._report = self._fitter.report
        self._tally = FileTally(split)

    def build(self, writer: TableWriter, columns: dict[str, str], limit: int | None) -> dict[str, Any]:
        """Write the first `limit` examples, and return the table's notes."""
        entries, encoder = self._preprocessor.entries(self._split), self._preprocessor.encoder
        work = batched_by_size(entries, BATCH_ROWS, lambda entry: size_of(entry.record), BATCH_CHARACTERS)
        batches = map_in_order(encoder, work, self._preprocessor.options.preprocessing_num_workers)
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
        if Completion in self._fitter.kinds:
            logger.info(
                "%s: each prompt is joined directly to its completion, with no chat template.", self._split.name
            )
        return {
            "shapes": entries.shape_names,
            "rows": self._report.rows,
            "truncated": self._report.counts[RowNotice.TRUNCATED] + self._report.counts[RowNotice.COMPLETION_TRUNCATED],
            "uses_template": Chat in self._fitter.kinds,
            "is_plain_text": self._fitter.kinds == {Document},
            "holds_blocks": self._preprocessor.joins_documents and Document in self._fitter.kinds,
            "stop_ids": sorted(self._fitter.stop_ids),
            "examples_by_file": self._tally.counts(),
            "notices": [notice.name for notice, count in self._report.counts.items() if count],
        }

    def _examples(self, results: Iterable[tuple[Place | str, Encoded | BadRow]]) -> Iterator[Fitted[Place | str]]:
        parts, part = parts_by_file(self._split), 0
        for place, result in results:
            if isinstance(result, BadRow):
                self._errors.add(place, str(result))
                continue
            self._errors.add_good(place)
            # No block spans two validation files that each get a loss.
            if parts and parts[file_of(place)] != part:
                part = parts[file_of(place)]
                yield from self._fitter.finish()
            yield from self._fitter.add(place, place, result)
        yield from self._fitter.finish()
