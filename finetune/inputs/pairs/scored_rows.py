"""The rows that `finetune predict` is to score with a reward model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings, Report, RowNotice
from finetune.inputs.pairs.options import PairDataOptions
from finetune.inputs.pairs.scoring import ScoredTextEncoder
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Notices, Row, RowErrors

_ROWS_FOR_SHAPE = 20
_ADVICE = (
    "Name the columns with --prompt_column and --completion_column, or with --chosen_column and --rejected_column."
)


@dataclass(frozen=True)
class ScoredRows:
    """Streams rows from the files. Nothing is kept, so every pass reads and tokenises them again."""

    split: FileSplit
    encoder: ScoredTextEncoder
    are_pairs: bool
    skip_bad_rows: bool
    notices: Notices

    @classmethod
    def open(cls, patterns: Sequence[str], options: PairDataOptions, tokenizer: Any, max_length: int) -> Self:
        """Most of the first rows decide whether every row is a pair or a single text."""
        split = FileSplit(resolve(patterns, flag="FILE", any_suffix=bool(options.file_format)), options)
        encoder = ScoredTextEncoder(
            tokenizer,
            max_length,
            prompt_column=options.prompt_column,
            completion_column=options.completion_column,
            chosen_column=options.chosen_column,
            rejected_column=options.rejected_column,
        )
        notices = Notices()
        errors = RowErrors(options.skip_bad_rows, notices)
        rows = split.rows(errors, known_columns=encoder.known_columns, plain_text=False)
        sample = list(islice(errors.counting_as_good(rows), _ROWS_FOR_SHAPE))
        if not sample:
            errors.finish()
            raise UsageError(f"{split.name} has no row that can be used.")
        are_pairs = bool(options.chosen_column) or 2 * sum(map(encoder.is_pair, sample)) >= len(sample)
        return cls(split, encoder, are_pairs, options.skip_bad_rows, notices)

    def __iter__(self) -> Iterator[tuple[Row, list[list[int]]]]:
        """Each row with the token ids of its text, or of its pair's texts. A bad row that is skipped has none."""
        errors, report = RowErrors(self.skip_bad_rows, self.notices, advice=_ADVICE), Report(self.encoder.max_length)
        for row in self.split.rows(errors, known_columns=self.encoder.known_columns, plain_text=False):
            findings: Findings = set()
            try:
                texts = self._encoded(row, findings)
            except BadRow as error:
                errors.add(row.place, str(error))
                texts = []
            else:
                errors.add_good(row.place)
                report.rows += 1
                report.add(findings, row.place)
            yield row, texts
        errors.finish()
        for line in report.lines(ignored=[RowNotice.MASKED, RowNotice.TEMPLATED_TEXTS]):
            self.notices.warning(line)

    def _encoded(self, row: Row, findings: Findings) -> list[list[int]]:
        return self.encoder.encode_pair(row, findings) if self.are_pairs else [self.encoder.encode(row, findings)]
