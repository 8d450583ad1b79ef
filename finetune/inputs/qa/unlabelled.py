"""The questions that `finetune predict` is to answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.chat.report import Findings, Report, quoted
from finetune.inputs.qa.articles import QuestionSplit
from finetune.inputs.qa.encoding import EncodedWindow, WindowEncoder
from finetune.inputs.qa.options import QaDataOptions
from finetune.inputs.qa.shapes import QuestionRecord, candidate_shapes
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Notices, Row, RowErrors
from finetune.inputs.tokenising.entries import ROWS_FOR_SHAPE, Shape, present_fields, recognise
from finetune.inputs.which_job import other_job_advice

_ADVICE = "Name the columns with --question_column and --context_column."


@dataclass(frozen=True)
class OpenQuestions:
    """Streams rows from the files. Nothing is kept, so every pass reads and tokenises them again."""

    split: QuestionSplit
    shape: Shape[QuestionRecord]
    encoder: WindowEncoder
    skip_bad_rows: bool
    notices: Notices

    @classmethod
    def open(cls, patterns: Sequence[str], options: QaDataOptions, encoder: WindowEncoder) -> Self:
        split = QuestionSplit(FileSplit(resolve(patterns, flag="FILE", any_suffix=bool(options.file_format)), options))
        shapes, notices = candidate_shapes(options, labelled=False), Notices()
        errors = RowErrors(options.skip_bad_rows, notices)
        rows = split.rows(errors, known_columns={name for each in shapes for name in each.required}, plain_text=False)
        sample = list(islice(errors.counting_as_good(rows), ROWS_FOR_SHAPE))
        if not sample:
            errors.finish()
            raise UsageError(f"{split.name} has no row that can be used.")
        columns = list(dict.fromkeys(name for row in sample for name in row.fields))
        if (shape := recognise(shapes, columns)) is None:
            fact = f"{split.name} has the columns {quoted(columns)}, and not {quoted(shapes[0].required)}."
            raise UsageError(f"{fact} {_ADVICE}{other_job_advice(sample, ['qa'])}")
        return cls(split, shape, encoder, options.skip_bad_rows, notices)

    def __iter__(self) -> Iterator[tuple[Row, str, list[EncodedWindow]]]:
        """Each row with its context and its windows. A bad row that is skipped has none."""
        errors = RowErrors(self.skip_bad_rows, self.notices, advice=_ADVICE)
        report = Report(self.encoder.sizes.max_length)
        for row in self.split.rows(errors, known_columns=self.shape.required, plain_text=False):
            findings: Findings = set()
            try:
                (record,) = self.shape.read(present_fields(row), findings)
                windows = self.encoder.encode(record, findings)
            except BadRow as error:
                errors.add(row.place, str(error))
                yield row, "", []
                continue
            errors.add_good(row.place)
            report.rows += 1
            report.add(findings, row.place)
            yield row, record.context, windows
        errors.finish()
        for line in report.lines():
            self.notices.warning(line)
