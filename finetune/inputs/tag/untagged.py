"""The texts, or lists of words, that `finetune predict` is to tag."""

from collections.abc import Iterator, Sequence
from itertools import islice

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import quoted
from finetune.inputs.chat.values import read_text
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.paths import resolve
from finetune.inputs.readers.split import reading_identity
from finetune.inputs.rows import Notices, Row, RowErrors, column_key
from finetune.inputs.tag.cells import read_words
from finetune.inputs.tag.options import TagDataOptions
from finetune.inputs.tag.shapes import TEXT_COLUMNS
from finetune.inputs.tag.words import WordEncoder, Words
from finetune.inputs.tokenising.entries import ROWS_FOR_SHAPE
from finetune.inputs.which_job import WORD_COLUMNS


class UntaggedRows:
    """Streams rows from the files. Nothing is kept, so every pass reads them again.

    `column` is the one that the user named. Otherwise `trained`, the model's, is tried before the usual names.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        options: DataOptions,
        encoder: WordEncoder,
        column: str | None,
        trained: str | None,
    ) -> None:
        files = resolve(patterns, flag="FILE", any_suffix=bool(options.file_format), conll=True)
        self.split = FileSplit(files, TagDataOptions(**reading_identity(options)))
        self._encoder, self._skip_bad_rows, self._notices = encoder, options.skip_bad_rows, Notices()
        wanted = [
            column_key(name) for name in ([column] if column else [trained, *TEXT_COLUMNS, *WORD_COLUMNS]) if name
        ]
        self._known = [*wanted, *WORD_COLUMNS]
        errors = RowErrors(options.skip_bad_rows, self._notices)
        sample = list(islice(errors.counting_as_good(self._rows(errors)), ROWS_FOR_SHAPE))
        if not sample:
            errors.finish()
            raise UsageError(f"{self.split.name} has no row that can be used.")
        columns = list(dict.fromkeys(name for row in sample for name in row.fields))
        found = [name for name in wanted if name in columns] or (columns if len(columns) == 1 and not column else [])
        if not found:
            raise UsageError(
                f"{self.split.name} has no column {quoted(wanted[:1] if column else ['text'])}. Its columns are "
                f"{quoted(columns)}. Name the one with the texts or words with --text_columns."
            )
        self._column = found[0]
        self.are_words = self._column in WORD_COLUMNS or any(isinstance(r.fields.get(found[0]), list) for r in sample)
        if not column:
            self._notices.info(f'{self.split.name}: tagging "{self._column}" (--text_columns).')

    def __iter__(self) -> Iterator[tuple[Row, Words | None, bool]]:
        """Each row, its words if it has any, and whether it is usable. A bad row is not, if those are skipped."""
        errors = RowErrors(self._skip_bad_rows, self._notices)
        for row in self._rows(errors):
            try:
                words = self._words(row)
            except BadRow as error:
                errors.add(row.place, str(error))
                yield row, None, False
            else:
                errors.add_good(row.place)
                yield row, words, True
        errors.finish()

    def _rows(self, errors: RowErrors) -> Iterator[Row]:
        """Each line of a plain text file is a row, without its line end."""
        continues = False
        for row in self.split.rows(errors, known_columns=self._known):
            is_line = continues or row.continues
            yield row._replace(fields={"text": row.fields["text"].removesuffix("\n")}) if is_line else row
            continues = row.continues

    def _words(self, row: Row) -> Words | None:
        value = row.fields.get(self._column)
        if not self.are_words:
            return self._encoder.from_text(read_text(value, f'"{self._column}"'))
        words = read_words(value, self._column)
        return self._encoder.from_list(words) if words else None
