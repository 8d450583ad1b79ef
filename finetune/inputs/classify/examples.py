"""A classifier's training, validation and test sets: checked, tokenised once, and cached."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engines.errors import UsageError
from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.cache.keys import tokenizer_digest
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk, Table, TableWriter
from finetune.inputs.cache.workers import batched, batched_by_size, map_in_order, progress_bar
from finetune.inputs.classify.corpus import Corpus, CorpusSplit, DataSchema, RowScan
from finetune.inputs.classify.dataset import ClassifyDataset, TextEncoder, characters_in
from finetune.inputs.classify.sources import open_sources
from finetune.inputs.labels.class_names import class_file_of
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import check_max_length
from finetune.inputs.readers import Split
from finetune.inputs.rows import counted
from finetune.inputs.tokenising.overlap import count_overlap

logger = logging.getLogger(__name__)

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000
_SCAN_COLUMNS = {"held_out": "<i8"}
# These number their positions from one past the padding token's id, which uses up the first rows of the table.
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "xmod")
# The flags, other than a split's own, that decide which texts and labels its rows give.
_MEANING_FLAGS = (
    *("task_name", "text_columns", "label_column", "problem_type", "label_delimiter", "decimal_comma"),
    *("skip_bad_rows", "validation_split_percentage"),
)


@dataclass(frozen=True, kw_only=True)
class ClassifyExamples:
    """`train` is None in a run that only evaluates, and `test` where none is named or it has no labels.

    A lone validation set is called "validation"; MNLI's are "matched" and "mismatched". `label_names` is empty for
    regression, and `metric_names`, the official ones of a GLUE task, for other data.
    """

    train: ClassifyDataset | None
    validation: dict[str, ClassifyDataset]
    test: ClassifyDataset | None
    problem_type: ProblemType
    label_names: tuple[str, ...]
    metric_names: tuple[str, ...]
    max_length: int | None
    schema: DataSchema

    @property
    def num_labels(self) -> int:
        """The number of outputs of the model's head."""
        return len(self.label_names) or 1

    @property
    def class_counts(self) -> dict[str, int]:
        """The training examples of each class."""
        return {} if self.train is None else self.train.class_counts

    @property
    def multi_label_rows(self) -> int | None:
        """The training examples, if each may be in several classes."""
        return len(self.train) if self.train and self.problem_type == "multi_label_classification" else None

    @property
    def eval_data(self) -> ClassifyDataset | dict[str, ClassifyDataset] | None:
        """The validation sets as an engine takes them: a lone one's metrics need no name."""
        return self.validation.get("validation", self.validation or None)

    @property
    def sets(self) -> dict[str, ClassifyDataset]:
        """All the sets, by name."""
        named = {"train": self.train, **self.validation, "test": self.test}
        return {name: dataset for name, dataset in named.items() if dataset is not None}


def load_classify_examples(
    options: ClassifyDataOptions,
    tokenizer: Any,
    *,
    model_limit: int | None,
    cache_dir: str | None,
    seed: int,
    model_labels: Sequence[str] = (),
    trained: DataSchema | None = None,
    trains: bool = True,
) -> ClassifyExamples:
    """`model_limit` is the most tokens that the model takes. `seed` only chooses the rows that are held out.

    `model_labels` are a trained model's class names, by which a run with no training data numbers its labels,
    and `trained` says how that model's own data was read.
    Unless the run `trains`, training data is read only if the validation rows are held out of it.
    """
    sources = open_sources(options, cache_dir)
    if not trains and not options.validation_split_percentage and (sources.validation or sources.test):
        sources = replace(sources, train=None)
    cached = _CachedCorpus(Corpus(options, sources, trained=trained), Cache(cache_dir))
    corpus = cached.corpus
    scan = cached.scan(seed, model_labels if corpus.train is None or not trains else ())
    encoder = TextEncoder(
        tokenizer,
        classify_max_length(options.max_length, tokenizer, model_limit, is_pair=len(scan.columns.texts) == 2),
    )

    # The small sets go first, so that a mistake in one does not wait for the training data to be tokenised.
    validation = {name: cached.dataset(part, scan, encoder) for name, part in corpus.validation.items()}
    test_part = cached.labelled_test(scan)
    test = None if test_part is None else cached.dataset(test_part, scan, encoder)
    examples = ClassifyExamples(
        train=None if corpus.train is None or not trains else cached.dataset(corpus.train, scan, encoder),
        validation=validation,
        test=test,
        problem_type=scan.labels.problem_type,
        label_names=scan.labels.names,
        metric_names=options.task.metrics if options.task else (),
        max_length=encoder.max_length,
        schema=DataSchema(scan.columns, *scan.labels.numbers[:1]),
    )
    _report(examples)
    return examples


def model_length_limit(config: Any, tokenizer: Any) -> int | None:
    """The most tokens that a model takes, or None if neither its config nor its tokenizer says."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if config.model_type in _POSITIONS_AFTER_PADDING:
        positions -= config.pad_token_id + 1
    # A tokenizer with no limit reports an enormous one.
    tokens = 0 if tokenizer is None else tokenizer.model_max_length
    return min((limit for limit in (positions, tokens) if 0 < limit < 10**9), default=None)


def classify_max_length(wanted: int | None, tokenizer: Any, model_limit: int | None, is_pair: bool) -> int | None:
    if wanted is None:
        return model_limit
    check_max_length(wanted, model_limit)
    least = tokenizer.num_special_tokens_to_add(pair=is_pair) + (2 if is_pair else 1)
    if wanted < least:
        raise UsageError(f"--max_length {wanted} leaves no room for text. It must be at least {least}.")
    return wanted


@dataclass(frozen=True)
class _HeldOut:
    """The positions in a scan's table. They are read only if examples have to be tokenised."""

    table: Table

    def __iter__(self) -> Iterator[int]:
        return (position for chunk in self.table.value_chunks("held_out") for position in chunk.tolist())


@dataclass(frozen=True)
class _CachedCorpus:
    corpus: Corpus
    cache: Cache

    def scan(self, seed: int, model_labels: Sequence[str]) -> RowScan:
        """Cached like the examples, so that a restart reads no row."""
        split, options = self.corpus.sources.defining, self.corpus.options
        class_file = class_file_of(split, options)
        key = {
            **self._key(split),
            "class_file": [class_file is not None, options.class_file is not None],
            "seed": seed if options.validation_split_percentage else None,
            "model_labels": list(model_labels),
            "trained": self.corpus.trained,
        }
        files = split.files if class_file is None else (*split.files, class_file)

        def build(writer: TableWriter) -> dict[str, Any]:
            scan = self.corpus.scan(seed, model_labels)
            for positions in batched(scan.held_out, _BATCH_ROWS):
                writer.append(Chunk.of([{"held_out": positions}], _SCAN_COLUMNS))
            return scan.to_json()

        table = self.cache.table(key, _SCAN_COLUMNS, build, files=files, source=split.name)
        return replace(RowScan.from_json(table.notes), held_out=_HeldOut(table), held_out_digest=table.fingerprint)

    def labelled_test(self, scan: RowScan) -> CorpusSplit | None:
        split = self.corpus.sources.test
        if split is None:
            return None
        key = {**self._key(split), "is_labelled": [scan.columns, scan.labels.names]}
        table = self.cache.table(
            key, {}, lambda _: {"is_labelled": self.corpus.labelled_test(scan) is not None}, files=split.files
        )
        return CorpusSplit(split, self.corpus.options.max_eval_samples) if table.notes["is_labelled"] else None

    def dataset(self, part: CorpusSplit, scan: RowScan, encoder: TextEncoder) -> ClassifyDataset:
        key = {
            **self._key(part.split),
            "scan": replace(scan, labels=replace(scan.labels, origin="")).to_json(),
            "part": [part.limit, part.is_held_out],
            "tokenizer": [tokenizer_digest(encoder.tokenizer), encoder.tokenizer.truncation_side, encoder.max_length],
        }
        build = functools.partial(self._build, part, scan, encoder)
        table = self.cache.table(key, encoder.columns, build, files=part.split.files, source=part.split.name)
        return ClassifyDataset(table, scan.labels)

    def _key(self, split: Split) -> dict[str, Any]:
        return {"split": split.identity, **{flag: getattr(self.corpus.options, flag) for flag in _MEANING_FLAGS}}

    def _build(self, part: CorpusSplit, scan: RowScan, encoder: TextEncoder, writer: TableWriter) -> dict[str, Any]:
        rows = ((example.text, example.target) for example in self.corpus.examples(part, scan))
        batches = batched_by_size(rows, _BATCH_ROWS, lambda row: characters_in(row[0]), _BATCH_CHARACTERS)
        workers = self.corpus.options.preprocessing_num_workers
        class_counts, truncated, longest = np.zeros(len(scan.labels.names), np.int64), 0, 0
        with (
            closing(map_in_order(encoder.encode, batches, workers)) as chunks,
            progress_bar(f"Tokenising {part.split.name}") as bar,
        ):
            for chunk, full_lengths in chunks:
                writer.append(chunk)
                if scan.labels.names:
                    class_counts += np.bincount(chunk.values["labels"], minlength=len(class_counts))
                truncated += int(np.count_nonzero(chunk.lengths["input_ids"] < full_lengths))
                longest = max(longest, *full_lengths)
                bar.update(len(chunk))
        return {"class_counts": class_counts.tolist(), "truncated": truncated, "longest": longest}


def _report(examples: ClassifyExamples) -> None:
    for name, dataset in examples.sets.items():
        if dataset.truncated:
            logger.warning(
                "%s: %s of %s (%.1f%%) truncated to %d tokens; the longest has %s.",
                *(name, f"{dataset.truncated:,}", counted(len(dataset), "example")),
                *(100 * dataset.truncated / len(dataset), examples.max_length, f"{dataset.longest:,}"),
            )
        if examples.train is None or dataset is examples.train:
            continue
        if shared := count_overlap(dataset.table, [examples.train.table]):
            logger.warning(
                "%s: %s of %s also in the training set, so the scores will look better than they are.",
                *(name, f"{shared:,}", counted(len(dataset), "example")),
            )
    if absent := [name for name, count in examples.class_counts.items() if not count]:
        listed = ", ".join(absent[:5]) + (", ..." if len(absent) > 5 else "")
        logger.warning("No training example is in %d of the %d classes: %s", len(absent), examples.num_labels, listed)
