"""One shard's rows, through the readers of the cached data. A Parquet file is read only where it is needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from finetune.inputs.options import ReadingOptions
from finetune.inputs.readers.columnar import BATCH_ROWS, as_damaged_file, open_parquet, rows_of_batches
from finetune.inputs.readers.dataset_folders import partition_of
from finetune.inputs.readers.decoding import seekable
from finetune.inputs.readers.reading import Reading, column_keys, known_keys
from finetune.inputs.readers.split import chosen_format, read_rows, reading_identity, with_partition
from finetune.inputs.rows import Row, RowErrors, with_nested_fields
from finetune.inputs.streaming.files import ShardFile

_BATCH_BYTES = 16 << 20
# Each read of a remote file is a request.
_BUFFER_BYTES = 8 << 20


class EmptyShard(Exception):
    """Spark writes a file for a partition with no rows, and `datasets` one for a shard."""


@dataclass(frozen=True)
class ShardSplit:
    """A `Split` of one file. Of a Parquet file, it may leave out the rows between `head` and `start`."""

    file: ShardFile
    options: ReadingOptions
    lines_are_rows: bool
    is_needed: Callable[[str], bool]
    """Whether a column is read although the caller does not know it. The others of a Parquet file are None."""
    head: int = 0
    """How many of the first rows are needed in any case."""
    start: int = 1
    """The number of the first row that is needed after those."""
    row_group_starts: set[int] = field(default_factory=set)
    """The numbers of the rows at which reading can start. It is filled as the file is read."""
    files: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        return str(self.file)

    @property
    def identity(self) -> Mapping[str, Any]:
        return {**reading_identity(self.options), "lines_are_rows": self.lines_are_rows, "file": self.file.identity()}

    def rows(self, errors: RowErrors, *, known_columns: Iterable[str] = (), plain_text: bool = True) -> Iterator[Row]:
        reading = Reading(self.file, self.options, errors, known_keys(known_columns))
        kind = "text" if self.lines_are_rows else chosen_format(reading)
        rows = self._parquet_rows(reading) if kind == "parquet" else read_rows(reading, kind, plain_text)
        if self.lines_are_rows:
            rows = (Row({"text": row.fields["text"].removesuffix("\n")}, row.place) for row in rows)
        partition = partition_of(PurePosixPath(self.file.relative).parent)
        is_empty = True
        for row in with_partition(with_nested_fields(rows, reading.known), partition, reading.known):
            is_empty = False
            yield row
        if is_empty and not errors.count:
            raise EmptyShard

    def class_names(self) -> Mapping[str, Sequence[str]]:
        return {}

    def _parquet_rows(self, reading: Reading) -> Iterator[Row]:
        with seekable(self.file) as file, as_damaged_file(self.file, "parquet"):
            # pyarrow has a buffer for each column, and another one would only split its reads in two.
            parquet = open_parquet(file.raw, _BUFFER_BYTES)
            keys = column_keys(parquet.schema_arrow.names, reading.known, self.file)
            needed = [name for key, name in keys.items() if key in reading.known or self.is_needed(key)]
            first = 1
            for group in range(parquet.num_row_groups):
                end = first + parquet.metadata.row_group(group).num_rows
                self.row_group_starts.add(first)
                rows = rows_of_batches(reading, parquet.schema_arrow, _batches(parquet, group, needed), first)
                if end > self.start:
                    yield from rows
                elif first <= self.head:
                    yield from islice(rows, self.head - first + 1)
                first = end


def _batches(parquet: Any, group: int, needed: list[str]) -> Iterator[Any]:
    """A row group, with nulls in the columns that are not needed, so that messages can still name them."""
    import pyarrow

    names, about = parquet.schema_arrow.names, parquet.metadata.row_group(group)
    size = min(max(_BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1), 1), BATCH_ROWS)
    for batch in parquet.iter_batches(size, row_groups=[group], columns=needed or None, use_threads=False):
        if needed:
            columns = [batch[name] if name in needed else pyarrow.nulls(len(batch)) for name in names]
            batch = pyarrow.record_batch(columns, names=names)
        yield batch
