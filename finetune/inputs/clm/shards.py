"""A file as a shard of a stream: its rows are tokenised as they are read, from any example on."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from engines.data.stream import Shard
from engines.errors import DamagedData, UsageError
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.chat.records import BadRow, Record, size_of
from finetune.inputs.chat.report import Report
from finetune.inputs.chat.spellings import meaning_of
from finetune.inputs.clm.encoding import Encoded
from finetune.inputs.clm.fitting import Fitted, ReportingFitter
from finetune.inputs.clm.options import TextDataOptions
from finetune.inputs.clm.preprocessing import Preprocessor
from finetune.inputs.rows import Place
from finetune.inputs.streaming.files import ShardFile
from finetune.inputs.streaming.log import StreamLog
from finetune.inputs.streaming.rows import EmptyShard, ShardSplit
from finetune.inputs.tokenising.entries import ROWS_FOR_SHAPE, Entry, may_affect_training
from finetune.inputs.tokenising.texts import BATCH_CHARACTERS, BATCH_ROWS

logger = logging.getLogger(__name__)


class _Mark(NamedTuple):
    """Where an entry is. A position is a mark and a token's offset in that entry, so checkpoints store these."""

    row: int
    """The number of its line or row."""
    part: int
    """How many entries of that row come before it."""
    digest: str
    """Of the entries up to and including it, from the start of the file or of its Parquet row group."""


@dataclass(frozen=True)
class Tokenising:
    """What the shards of one source share."""

    preprocessor: Preprocessor[Any]
    lines_are_rows: bool
    stop_ids: frozenset[int]
    """Those that the sample ends its examples with."""
    log: StreamLog


def shard_split(file: ShardFile, options: TextDataOptions, lines_are_rows: bool, start: int = 1) -> ShardSplit:
    return ShardSplit(file, options, lines_are_rows, _is_needed, ROWS_FOR_SHAPE, start)


class ClmShard(Shard):
    def __init__(self, file: ShardFile, tokenising: Tokenising) -> None:
        self.name, self.version, self.modified = file.relative, file.listed.version, file.listed.modified
        self._file, self._tokenising, self._preprocessor = file, tokenising, tokenising.preprocessor

    def known_version(self) -> str | None:
        return self._file.version

    def has_version(self, version: str) -> bool:
        return self._file.has_version(version)

    def read(self, start: Any, verify: bool) -> Iterator[tuple[Any, Any]]:
        mark, offset = (None, None) if start is None else (_Mark(*start[:3]), start[3])
        try:
            yield from self._examples(self._entries_from(mark, verify), offset)
        except EmptyShard:
            if start is not None and verify:
                raise self._file.changed_error() from None
            self._tokenising.log.notices_for(str(self._file)).warning(f"Ignoring {self._file}, which has no rows.")
        except DamagedData:
            raise
        except UsageError as error:
            raise DamagedData(f"{error}\nAfter correcting the file, resume with --resume_with_changes data.") from error

    def _examples(
        self, entries: Iterator[tuple[_Mark, Entry[Record]]], offset: int | None
    ) -> Iterator[tuple[Any, Any]]:
        shared = self._tokenising
        fitter = self._preprocessor.fitter(offset)
        for batch in batched_by_size(entries, BATCH_ROWS, lambda item: size_of(item[1].record), BATCH_CHARACTERS):
            marks, records = zip(*batch, strict=True)
            fitter.report = Report(self._preprocessor.max_length)
            results = zip(marks, self._preprocessor.encoder(list(records)), strict=True)
            examples = [example for mark, result in results for example in self._examples_of(fitter, mark, *result)]
            shared.log.add_report(fitter.report)
            self._warn_of_new_stop_token(fitter.stop_ids)
            yield from examples
        yield from map(self._with_position, fitter.finish())

    def _examples_of(
        self, fitter: ReportingFitter[_Mark], mark: _Mark, place: Place | str, result: Encoded | BadRow
    ) -> Iterator[tuple[Any, Any]]:
        if not isinstance(result, BadRow):
            yield from map(self._with_position, fitter.add(mark, place, result))
            return
        if not self._preprocessor.options.skip_bad_rows:
            raise DamagedData(
                f"{place}: {str(result).removesuffix('.')}.\nResume with --skip_bad_rows, or correct the row and "
                "resume with --resume_with_changes data."
            )
        self._tokenising.log.add_skipped(place, str(result))
        # A row that would have been a part of a block has no place of its own to leave empty.
        if not self._preprocessor.joins_documents and not fitter.is_in_row:
            yield None, [*mark, None]

    def _entries_from(self, start: _Mark | None, verify: bool) -> Iterator[tuple[_Mark, Entry[Record]]]:
        entries = self._marked_entries(start.row if start else 1)
        if start is not None:
            first = next((item for item in entries if item[0][:2] >= start[:2]), None)
            if verify and (first is None or first[0] != start):
                raise self._file.changed_error()
            if first is not None:
                yield first
        yield from entries

    def _marked_entries(self, first_row: int) -> Iterator[tuple[_Mark, Entry[Record]]]:
        shared = self._tokenising
        split = shard_split(self._file, self._preprocessor.options, shared.lines_are_rows, first_row)
        notices = shared.log.notices_for(split.name)
        digest, row, part = None, 0, 0
        for entry in self._preprocessor.entries(split, notices):
            # A bad line of a text file comes before the piece of text that surrounds it, so numbers may fall.
            number = entry.place.number if isinstance(entry.place, Place) else row
            row, part = (number, 0) if number > row else (row, part + 1)
            if digest is None or (not part and row in split.row_group_starts):
                digest = xxhash.xxh3_64()
            digest.update(_content(entry.record))
            yield _Mark(row, part, digest.hexdigest()), entry

    def _warn_of_new_stop_token(self, stop_ids: set[int]) -> None:
        if not stop_ids <= self._tokenising.stop_ids and self._tokenising.log.is_new("stop tokens"):
            logger.warning(
                "%s ends examples with another token than the stream's last shard does, so the saved model may not "
                "stop on it. Give each shape of data a source of its own, with --train_weights.",
                self._file,
            )

    def _with_position(self, fitted: Fitted[_Mark]) -> tuple[dict[str, np.ndarray], list[Any]]:
        example = self._preprocessor.example(fitted.cells())
        return {name: values.astype(np.int32) for name, values in example.items()}, [*fitted.entry, fitted.offset]


def _content(record: Record | BadRow) -> bytes:
    values = None if isinstance(record, BadRow) else list(vars(record).values())
    return json.dumps(values, default=str).encode()


def _is_needed(column: str) -> bool:
    """The columns that no shape reads, but that a warning or an error depends on."""
    return may_affect_training(column) or meaning_of("column", column) is not None
