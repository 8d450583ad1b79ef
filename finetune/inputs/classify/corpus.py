"""A classifier's data as texts and labels, with no tokenizer."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice, repeat
from typing import Any, NamedTuple, Self

from engines.errors import UsageError
from finetune.inputs.classify.sources import Sources
from finetune.inputs.labels.cells import BadCell, RawLabel, label_of, texts_of
from finetune.inputs.labels.class_names import MODEL, check_same_numbering, given_class_names
from finetune.inputs.labels.columns import (
    SAMPLE_ROWS,
    Columns,
    choose_columns,
    known_columns,
    warning_of_unused,
    with_trained_columns,
)
from finetune.inputs.labels.label_scan import LabelScan, LabelTally
from finetune.inputs.labels.label_space import LabelSpace, Target
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.readers import Split
from finetune.inputs.rows import Notices, Place, Row, RowErrors, column_key

_ADVICE = (
    "Check the guesses above, and set what is wrong with --text_columns, --label_column, --problem_type, "
    "--class_file or the flags for the file's format."
)


class Example(NamedTuple):
    """`text` has one entry, or two for a pair. `LabelSpace.shown` gives the name of `target`."""

    text: list[str]
    target: Target
    place: Place


@dataclass(frozen=True)
class RowScan:
    """What a full pass over the training data finds. `held_out` holds positions among its usable rows, in order."""

    columns: Columns
    labels: LabelSpace
    held_out: Iterable[int] = ()
    held_out_digest: str = ""
    """Stands for `held_out` in the JSON form, whose size must not depend on the number of rows."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(dataclasses.replace(self, held_out=()))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        texts, labels = saved["columns"]
        space = saved["labels"] | {name: tuple(saved["labels"][name]) for name in ("names", "numbers")}
        return cls(Columns(tuple(map(tuple, texts)), tuple(labels)), LabelSpace(**space))


class DataSchema(NamedTuple):
    """How a model's training data was read. `first_number` stood for the first class, where classes had numbers."""

    columns: Columns
    first_number: int = 0


class CorpusSplit(NamedTuple):
    """A set of examples: a split, or that side of a hold-out for which `is_held_out` is True or False."""

    split: Split
    limit: int | None
    is_held_out: bool | None = None


@dataclass(frozen=True)
class Corpus:
    """Streams examples from the files. Nothing is kept, so every call reads them again."""

    options: ClassifyDataOptions
    sources: Sources
    notices: Notices = dataclasses.field(default_factory=Notices)
    trained: DataSchema | None = None
    shared: RowScan | None = None
    """The columns and classes, where they were decided together with those of a mixture's other sources."""

    @property
    def train(self) -> CorpusSplit | None:
        if self.sources.train is None:
            return None
        is_held_out = False if self.options.validation_split_percentage else None
        return CorpusSplit(self.sources.train, self.options.max_train_samples, is_held_out)

    @property
    def validation(self) -> dict[str, CorpusSplit]:
        if self.options.validation_split_percentage and self.sources.train:
            return {"validation": CorpusSplit(self.sources.train, self.options.max_eval_samples, is_held_out=True)}
        return {
            name: CorpusSplit(split, self.options.max_eval_samples) for name, split in self.sources.validation.items()
        }

    @property
    def _trained_columns(self) -> Columns | None:
        return None if self.trained is None else self.trained.columns

    def scan(self, seed: int, model_labels: Sequence[str] = ()) -> RowScan:
        split, options = self.sources.defining, self.options
        if options.validation_split_percentage and self.sources.train is None:
            raise UsageError("--validation_split_percentage needs training data to hold rows out of.")
        if (scan := self.shared) is None:
            columns, labels = self.label_scan(model_labels)
            scan = RowScan(columns, labels.label_space())
        if not options.validation_split_percentage:
            return scan
        # It imports numpy, which `finetune inspect` otherwise starts without.
        from finetune.inputs.labels.holdout import held_out_rows

        targets = (example.target for example in self.examples(CorpusSplit(split, None), scan))
        return dataclasses.replace(scan, held_out=held_out_rows(targets, options.validation_split_percentage, seed))

    def label_scan(self, model_labels: Sequence[str]) -> tuple[Columns, LabelScan]:
        """Read all the labels, whatever `max_train_samples`: a file sorted by class has few in its first rows."""
        split, options = self.sources.defining, self.options
        sample = self._sample(split)
        columns = choose_columns(sample, with_trained_columns(self._trained_columns, sample, options), split.name)
        if not (options.task or (options.text_columns and options.label_column)):
            self.notices.info(f"{split.name}: taking {columns} (--text_columns, --label_column).")
        tally, errors = LabelTally(), self._errors()
        for _, label, place in self._labelled(split, columns, errors):
            errors.add_good(place)
            tally.add(label)
        # Rows that are to be skipped are reported with those that the next pass finds.
        if not options.skip_bad_rows or not tally.rows:
            _finish(errors, split, tally.rows)
        given = given_class_names(split, columns.labels[0], options, model_labels, self.notices)
        if given is not None and given.origin == MODEL:
            check_same_numbering(split, options, tally.values, given.names, self.notices)
            given = given._replace(first_number=self.trained.first_number if self.trained else 0)
        where = f'"{columns.labels[0]}" in {split.name}'
        return columns, LabelScan(tally, options, given, where, self.notices)

    def columns_like(self, theirs: Columns) -> Columns:
        """The columns of a mixture's own validation and test files: those that the flags name, or else a source's."""
        split = self.sources.defining
        if self.sources.validation and (self.options.text_columns or self.options.label_column):
            sample = self._sample(split)
            return choose_columns(sample, with_trained_columns(theirs, sample, self.options), split.name)
        # A test set need not have labels.
        return theirs._replace(labels=tuple(map(column_key, self.options.label_column)) or theirs.labels)

    def examples(self, part: CorpusSplit, scan: RowScan) -> Iterator[Example]:
        """The part's examples in file order. Bad rows are raised, or reported, when the last has been given."""
        errors, count = self._errors(), 0
        examples = self._interpreted(part.split, scan, errors)
        if part.is_held_out is not None:
            examples = compress(examples, (is_held == part.is_held_out for is_held in _marks_at(scan.held_out)))
        for example in islice(examples, part.limit):
            count += 1
            yield example
        _finish(errors, part.split, count)

    def labelled_test(self, scan: RowScan) -> CorpusSplit | None:
        """The test set, unless its labels are withheld: the column is absent, empty, or -1 as on the Hub."""
        split = self.sources.test
        if split is None:
            return None
        sample = self._sample(split)
        columns = choose_columns(sample, self.options, split.name, like=scan.columns)
        withheld = (None, "") if "-1" in scan.labels.names else (None, "", -1, "-1")
        if all(row.fields.get(name) in withheld for row in sample for name in columns.labels):
            self.notices.warning(f"{split.name} has no labels, so it will not be scored.")
            return None
        return CorpusSplit(split, self.options.max_eval_samples)

    def _interpreted(self, split: Split, scan: RowScan, errors: RowErrors) -> Iterator[Example]:
        columns = choose_columns(self._sample(split), self.options, split.name, like=scan.columns)
        if not columns.labels:
            raise UsageError(f'{split.name} has no column "{scan.columns.labels[0]}", so it has no labels to score.')
        if columns != scan.columns and not self.options.task:
            self.notices.info(f"{split.name}: taking {columns}.")
        self._check_numbering(split, columns, scan.labels)
        for texts, label, place in self._labelled(split, columns, errors):
            try:
                target = scan.labels.target(label, columns.labels)
            except BadCell as bad:
                bad.report(errors, place)
            else:
                errors.add_good(place)
                yield Example(texts, target, place)

    def _check_numbering(self, split: Split, columns: Columns, labels: LabelSpace) -> None:
        recorded = tuple(split.class_names().get(columns.labels[0], ()))
        numbered = labels.names_by_number
        if recorded != numbered and sorted(recorded) == sorted(numbered):
            raise UsageError(
                f"{split.name} numbers its classes as {', '.join(recorded)}, but {labels.origin} as "
                f"{', '.join(numbered)}. Write the labels as names, or number them the same way."
            )

    def _labelled(
        self, split: Split, columns: Columns, errors: RowErrors
    ) -> Iterator[tuple[list[str], RawLabel, Place]]:
        rows = self._rows(split, errors)
        # A GLUE task's extra columns are known: MNLI has one for each annotator's label.
        if not self.options.task:
            rows = warning_of_unused(rows, columns.names, self.notices)
        for row in rows:
            try:
                # QQP has a few empty questions, and its published scores count them.
                texts = texts_of(row.fields, columns, may_be_empty=self.options.task is not None)
                label = label_of(row.fields, columns, self.options)
            except BadCell as bad:
                bad.report(errors, row.place)
            else:
                yield texts, label, row.place

    def _sample(self, split: Split) -> list[Row]:
        errors = self._errors()
        sample = list(islice(errors.counting_as_good(self._rows(split, errors)), SAMPLE_ROWS))
        if not sample:
            _finish(errors, split, 0)
        return sample

    def _errors(self) -> RowErrors:
        return RowErrors(self.options.skip_bad_rows, self.notices, advice=_ADVICE)

    def _rows(self, split: Split, errors: RowErrors) -> Iterator[Row]:
        return split.rows(errors, known_columns=known_columns(self.options, self._trained_columns), plain_text=False)


def _marks_at(positions: Iterable[int]) -> Iterator[bool]:
    """An endless sequence that is true at these positions, which are in order."""
    start = 0
    for position in positions:
        yield from repeat(False, position - start)
        yield True
        start = position + 1
    yield from repeat(False)


def _finish(errors: RowErrors, split: Split, usable_rows: int) -> None:
    errors.finish()
    if not usable_rows:
        raise UsageError(f"{split.name} has no row that can be used.")
