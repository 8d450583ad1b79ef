"""Filling a cache table from a split, for a job in which each record gives its examples without regard to others."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy.typing as npt

from engines.errors import UsageError
from finetune.inputs.cache.table import Chunk, TableWriter
from finetune.inputs.cache.workers import batched_by_size, map_in_order, progress_bar
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings, Report
from finetune.inputs.mixing import FileTally
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import Place, RowErrors
from finetune.inputs.tokenising.entries import Entries, Entry
from finetune.inputs.tokenising.hold_out import SAME_ROW
from finetune.inputs.tokenising.splits import SourceTables
from finetune.inputs.tokenising.texts import BATCH_CHARACTERS, BATCH_ROWS

logger = logging.getLogger(__name__)

R = TypeVar("R")
Cells = Mapping[str, npt.ArrayLike]
"""One example as it is stored: a flat sequence of integers for each column."""


@dataclass
class EncodedRecord:
    examples: Sequence[Cells]
    """One, or the windows of a long text, which are held out and limited together. With none, say why in `findings`."""
    findings: Findings = field(default_factory=set)
    counts: Mapping[str, int] = field(default_factory=dict)
    """Added up over the records, into the table's `notes["counts"]`."""


class TableBuilder(ABC, Generic[R]):
    """Turns any split of one source into a table. `max_train_samples` and `max_eval_samples` count records."""

    advice: str
    """What to do about a file in which most rows are bad."""

    def __init__(self, options: DataOptions, max_length: int) -> None:
        self.options = options
        self.max_length = max_length

    @property
    @abstractmethod
    def key(self) -> Mapping[str, Any]:
        """As JSON, all else that the examples depend on: the job's name, the tokenizer, and the job's own flags."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, str]:
        """The numpy type of each column. `ids` holds all of an example's tokens."""

    @abstractmethod
    def entries(self, split: Split) -> Entries[R]: ...

    @abstractmethod
    def characters_in(self, record: R) -> int:
        """About how long a record is, which bounds the memory of a batch."""

    @abstractmethod
    def encode(self, record: R) -> EncodedRecord:
        """May raise BadRow. This runs in forked workers, so it must not change the builder."""

    def tables(self) -> SourceTables:
        key = {**self.key, "max_length": self.max_length, "skip_bad_rows": self.options.skip_bad_rows}
        return SourceTables(key, self._stored_columns, self.build, limits_rows=True)

    def build(self, split: Split, writer: TableWriter, limit: int | None) -> dict[str, Any]:
        """Write the examples of the first `limit` records, and return the table's notes."""
        errors, report = RowErrors(self.options.skip_bad_rows, advice=self.advice), Report(self.max_length)
        entries, tally, counts = self.entries(split), FileTally(split), Counter[str]()
        work = batched_by_size(entries, BATCH_ROWS, self._size_of, BATCH_CHARACTERS)
        batches = map_in_order(self._encode_all, work, self.options.preprocessing_num_workers)
        with closing(batches), progress_bar(f"Tokenising {split.name}") as bar:
            usable = _usable(itertools.chain.from_iterable(batches), errors, report)
            for place, chunk, own_counts in itertools.islice(usable, limit):
                tally.add(place, len(chunk))
                counts.update(own_counts)
                writer.append(chunk)
                bar.update()
        errors.finish()
        if not writer.rows:
            causes = report.lines() or ["Every row is bad."]
            raise UsageError("\n  ".join([f"{split.name} has no usable row:", *causes]))
        for line in report.lines():
            logger.warning("%s", line)
        notes = {"shapes": entries.shape_names, "rows": report.rows, "examples_by_file": tally.counts()}
        return {**notes, "counts": dict(counts)}

    @property
    def _stored_columns(self) -> dict[str, str]:
        return {**self.columns, SAME_ROW: "<u1"}

    def _size_of(self, entry: Entry[R]) -> int:
        return 0 if isinstance(entry.record, BadRow) else self.characters_in(entry.record)

    def _encode_all(self, entries: list[Entry[R]]) -> list[Entry[tuple[Chunk, Mapping[str, int]]]]:
        columns, results = self._stored_columns, list[Entry[Any]]()
        for place, record, findings in entries:
            try:
                if isinstance(record, BadRow):
                    raise record
                encoded = self.encode(record)
            except BadRow as error:
                results.append(Entry(place, error))
                continue
            rows = [{**cells, SAME_ROW: [1] if number else []} for number, cells in enumerate(encoded.examples)]
            results.append(Entry(place, (Chunk.of(rows, columns), encoded.counts), {*findings, *encoded.findings}))
        return results


def _usable(
    results: Iterable[Entry[tuple[Chunk, Mapping[str, int]]]], errors: RowErrors, report: Report
) -> Iterator[tuple[Place | str, Chunk, Mapping[str, int]]]:
    """The records that have examples. The others are accounted for in `errors` or in `report`."""
    for place, result, findings in results:
        if isinstance(result, BadRow):
            errors.add(place, str(result))
            continue
        errors.add_good(place)
        report.rows += 1
        report.add(findings, place)
        if len(result[0]):
            yield place, *result
