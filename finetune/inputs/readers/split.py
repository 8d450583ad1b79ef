"""A split: the rows of some files, one after another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from engines.errors import UsageError
from finetune.inputs.options import FileFormat, ReadingOptions
from finetune.inputs.readers.columnar import columnar_class_names, read_columnar
from finetune.inputs.readers.conll import read_conll
from finetune.inputs.readers.dataset_folders import partition_values
from finetune.inputs.readers.delimited import read_delimited
from finetune.inputs.readers.formats import format_by_name, format_of, is_conll
from finetune.inputs.readers.json_rows import read_json
from finetune.inputs.readers.plain_text import read_plain_text
from finetune.inputs.readers.reading import Reading, known_keys
from finetune.inputs.readers.workbook import read_workbook
from finetune.inputs.rows import Row, RowErrors, counted, listed, role_of_column, with_nested_fields

_READING_FLAGS = ("file_format", "encoding", "delimiter", "quoted_cells", "header_row", "column_names", "sheet")


class Split(Protocol):
    """Rows that can be streamed any number of times. The content of `files`, with `identity`, determines them."""

    @property
    def name(self) -> str:
        """What to call the split in a message."""

    @property
    def files(self) -> tuple[Path, ...]:
        """The local files, in reading order; none for a Hub dataset."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """The rest of a cache's key, as JSON values: the reading flags, or a dataset's fingerprint."""

    def rows(self, errors: RowErrors, *, known_columns: Iterable[str] = (), plain_text: bool = True) -> Iterator[Row]:
        """Stream the rows in order, in constant memory. Those that cannot be read go to `errors`.

        `known_columns` are the names that the caller could use; they help to find a table's header. A table with no
        header has the columns `column_1`, `column_2` and so on. A name that is a dotted path becomes a field of each
        row that has a value there. Without `plain_text`, a .txt file is read as a table.
        """

    def class_names(self) -> Mapping[str, Sequence[str]]:
        """The names that the data itself gives to the numbers in a column, as `datasets.ClassLabel` does."""


@dataclass(frozen=True)
class FileSplit:
    files: tuple[Path, ...]
    options: ReadingOptions
    entries: tuple[str, ...] = ()
    """For each file, the file, folder or glob by which the user named it."""
    has_parts: bool = False
    """Whether each entry gets a loss of its own."""

    @property
    def parts(self) -> list[int]:
        """For each file, the number of its part. Empty if the split is all one."""
        numbers = {entry: number for number, entry in enumerate(dict.fromkeys(self.entries))}
        return [numbers[entry] for entry in self.entries] if self.has_parts and len(numbers) > 1 else []

    @property
    def name(self) -> str:
        first, *others = self.files
        return f"{first} and {len(others):,} more" if others else str(first)

    @property
    def identity(self) -> Mapping[str, Any]:
        formats = [self._format(path) for path in self.files]
        files = {"formats": formats, "partitions": partition_values(self.files), "parts": self.parts}
        return {**reading_identity(self.options), **files}

    def rows(self, errors: RowErrors, *, known_columns: Iterable[str] = (), plain_text: bool = True) -> Iterator[Row]:
        known, empty = known_keys(known_columns), []
        for path, partition in zip(self.files, partition_values(self.files), strict=True):
            errors_before, is_empty = errors.count, True
            reading = Reading(path, self.options, errors, known)
            rows = read_rows(reading, chosen_format(reading), plain_text)
            for row in with_partition(with_nested_fields(rows, known), partition, known):
                is_empty = False
                yield row
            if is_empty and errors.count == errors_before:
                empty.append(path)
        if len(empty) == len(self.files):
            raise UsageError(f"{self.name} {'has' if len(empty) == 1 else 'have'} no rows of data.")
        if empty:
            # Spark writes a file for a partition with no rows, and `datasets` one for a shard.
            errors.notices.warning(f"Ignoring {counted(len(empty), 'file')} with no rows of data: {listed(empty)}.")

    def class_names(self) -> Mapping[str, Sequence[str]]:
        first = self.files[0]
        kind = self._format(first)
        return columnar_class_names(first, kind) if kind in ("parquet", "arrow") else {}

    def _format(self, path: Path) -> FileFormat:
        return self.options.file_format or format_of(path, self.options.encoding)


def reading_identity(options: ReadingOptions) -> dict[str, Any]:
    return {flag: getattr(options, flag) for flag in _READING_FLAGS}


def chosen_format(reading: Reading) -> FileFormat:
    if reading.options.file_format is not None:
        return reading.options.file_format
    kind = format_of(reading.path, reading.options.encoding)
    named = format_by_name(reading.path)
    if reading.options.expects_conll:
        # A first word such as "text", or a comment with commas, looks like a table's header.
        is_named = named == "conll" and kind in ("csv", "tsv")
        if is_named or (kind in ("text", "tsv") and is_conll(reading.path, reading.options.encoding)):
            kind = "conll"
    if kind != named:
        reading.log_guess(f"reading it as {kind}, based on its content (--file_format)")
    return kind


def with_partition(rows: Iterable[Row], partition: Mapping[str, str | None], known: frozenset[str]) -> Iterator[Row]:
    """The rows, with the columns that the names of their file's folders give."""
    # A job warns of an unused column with a role, such as the weight of weight=0/.
    from_folders = {key: value for key, value in partition.items() if key in known or role_of_column(key)}
    for row in rows:
        yield row._replace(fields={**from_folders, **row.fields}) if from_folders else row


def read_rows(reading: Reading, kind: FileFormat, plain_text: bool) -> Iterator[Row]:
    match kind:
        case "json":
            return read_json(reading)
        case "conll":
            return read_conll(reading)
        case "xlsx":
            return read_workbook(reading)
        case "parquet" | "arrow":
            return read_columnar(reading, kind)
        case "text" if plain_text:
            return read_plain_text(reading)
        case _:
            return read_delimited(reading, usual_delimiter="," if kind == "csv" else "\t")
