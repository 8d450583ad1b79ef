"""The texts that `finetune predict` is to label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from engines.errors import UsageError
from finetune.inputs.labels.cells import BadCell, texts_of
from finetune.inputs.labels.columns import SAMPLE_ROWS, Columns, choose_texts, known_columns, with_trained_columns
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.formats import format_of
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Notices, Row, RowErrors


@dataclass(frozen=True)
class Texts:
    """Streams rows from the files. Nothing is kept, so every pass reads them again."""

    split: FileSplit
    columns: Columns
    known: Sequence[str]
    skip_bad_rows: bool
    notices: Notices

    @classmethod
    def open(cls, patterns: Sequence[str], options: ClassifyDataOptions, trained: Columns | None) -> Self:
        """`trained` are the model's columns. They are taken where the files have them and the flags name none."""
        files = resolve(patterns, flag="FILE", any_suffix=bool(options.file_format))
        if plain := [path for path in files if _has_one_text_per_line(path, options)]:
            if tables := [path for path in files if path not in plain]:
                raise UsageError(
                    f"{plain[0]} has one text per line, but {tables[0]} is a table. Label them in two runs."
                )
            options = replace(options, delimiter="\t", quoted_cells=False, header_row=0, column_names=("text",))
        split, known, notices = FileSplit(files, options), known_columns(options, trained), Notices()
        errors = RowErrors(options.skip_bad_rows, notices)
        rows = split.rows(errors, known_columns=known, plain_text=False)
        sample = list(islice(errors.counting_as_good(rows), SAMPLE_ROWS))
        if not sample:
            errors.finish()
            raise UsageError(f"{split.name} has no row that can be used.")
        columns = Columns(choose_texts(sample, with_trained_columns(trained, sample, options), split.name), ())
        if trained is not None and len(trained.texts) != len(columns.texts):
            raise UsageError(
                f"{split.name} gives {columns}, but the model was trained on {trained._replace(labels=())}. "
                "Pass --text_columns."
            )
        if not options.text_columns:
            notices.info(f"{split.name}: taking {columns} (--text_columns).")
        return cls(split, columns, known, options.skip_bad_rows, notices)

    def __iter__(self) -> Iterator[tuple[Row, list[str] | None]]:
        """Each row with its text or pair. One with no text is a bad row; if those are skipped, it comes with None."""
        errors = RowErrors(self.skip_bad_rows, self.notices)
        for row in self.split.rows(errors, known_columns=self.known, plain_text=False):
            try:
                texts = texts_of(row.fields, self.columns, may_be_empty=False)
            except BadCell as bad:
                bad.report(errors, row.place)
                texts = None
            else:
                errors.add_good(row.place)
            yield row, texts
        errors.finish()


def _has_one_text_per_line(path: Path, options: ClassifyDataOptions) -> bool:
    """Plain text with no tabs. Read as a table, it could be split at its commas, or lose a line as the header."""
    describes_a_table = options.delimiter or options.header_row or options.column_names or options.text_columns
    if describes_a_table or (options.file_format or format_of(path, options.encoding)) != "text":
        return False
    lines = FileSplit((path,), options).rows(RowErrors(skip_bad_rows=True, notices=Notices(silent=True)))
    return not any("\t" in line.fields["text"] for line in islice(lines, SAMPLE_ROWS))
