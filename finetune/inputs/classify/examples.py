"""A classifier's training, validation and test sets: checked, tokenised once, and cached."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engines.data.mixture import Mixture
from engines.data.parts import Parts
from engines.errors import UsageError
from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.cache.store import Cache
from finetune.inputs.classify.caching import CachedCorpus, cached_shared_scans
from finetune.inputs.classify.corpus import DataSchema
from finetune.inputs.classify.dataset import ClassifyDataset, TextEncoder
from finetune.inputs.classify.mixture import is_mixture, open_corpora, with_scans
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.mixing import (
    Evaluated,
    class_counts_per_epoch,
    joined,
    joined_by_source,
    labelled_members,
    members,
    mixed,
)
from finetune.inputs.options import check_max_length
from finetune.inputs.rows import Notices, counted
from finetune.inputs.tokenising.overlap import count_overlap, without_held_out

logger = logging.getLogger(__name__)

# These number their positions from one past the padding token's id, which uses up the first rows of the table.
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "xmod")


@dataclass(frozen=True, kw_only=True)
class ClassifyExamples:
    """`train` is None in a run that only evaluates, and `test` where none is named or it has no labels.

    A lone validation set is called "validation"; MNLI's are "matched" and "mismatched". `label_names` is empty for
    regression, and `metric_names`, the official ones of a GLUE task, for other data.
    """

    train: ClassifyDataset | Mixture | None
    validation: dict[str, ClassifyDataset | Parts]
    test: ClassifyDataset | Parts | None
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
    def class_counts(self) -> dict[str, float]:
        """The examples of each class in an epoch, which in a mixture depend on the shares."""
        return {} if self.train is None else class_counts_per_epoch(self.train)

    @property
    def multi_label_rows(self) -> int | None:
        """The training examples, if each may be in several classes."""
        return len(self.train) if self.train and self.problem_type == "multi_label_classification" else None

    @property
    def eval_data(self) -> ClassifyDataset | Parts | dict[str, ClassifyDataset | Parts] | None:
        """The validation sets as an engine takes them: a lone one's metrics need no name."""
        return self.validation.get("validation", self.validation or None)

    @property
    def sets(self) -> dict[str, ClassifyDataset | Mixture]:
        """All the sets, by name."""
        named = {"train": self.train, **self.validation, "test": self.test}
        return {name: dataset for name, dataset in named.items() if dataset is not None}

    @property
    def by_source(self) -> dict[str, ClassifyDataset]:
        return labelled_members(self.sets)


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
    cache, corpora = Cache(cache_dir), open_corpora(options, cache_dir, Notices(), trained=trained, trains=trains)
    training = [source for source, corpus in corpora if trains and corpus.train is not None]
    model_labels = () if training else model_labels
    if is_mixture(corpora):
        corpora = with_scans(corpora, cached_shared_scans(corpora, cache, model_labels))
    cached = {source.name: CachedCorpus(corpus, cache) for source, corpus in corpora}
    scans = {name: each.scan(seed, model_labels) for name, each in cached.items()}
    scan = scans[(training[0] if training else corpora[0].source).name]
    encoder = TextEncoder(
        tokenizer,
        classify_max_length(options.max_length, tokenizer, model_limit, is_pair=len(scan.columns.texts) == 2),
    )

    # The small sets go first, so that a mistake in one does not wait for the training data to be tokenised.
    validation = {
        (source, name): each.evaluated(source, part, scans[source], encoder)
        for source, each in cached.items()
        for name, part in each.corpus.validation.items()
    }
    test = [
        each.evaluated(source, part, scans[source], encoder)
        for source, each in cached.items()
        if (part := each.labelled_test(scans[source])) is not None
    ]
    datasets = {source.name: cached[source.name].training(scans[source.name], encoder) for source in training}
    held_out = {
        source.name: validation[source.name, "validation"].dataset.table
        for source in training
        if source.options.validation_split_percentage
    }
    datasets = {name: replace(own, table=without_held_out(name, own.table, held_out)) for name, own in datasets.items()}
    examples = ClassifyExamples(
        train=mixed(training, list(datasets.values())) if training else None,
        validation=_validation_sets(validation),
        test=joined_by_source(test),
        problem_type=scan.labels.problem_type,
        label_names=scan.labels.names,
        metric_names=options.task.metrics if options.task else (),
        max_length=encoder.max_length,
        schema=DataSchema(scan.columns, scan.labels.first_number or 0),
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


def _validation_sets(sets: Mapping[tuple[str, str], Evaluated[ClassifyDataset]]) -> dict[str, ClassifyDataset | Parts]:
    """`sets` are by source and name. One source's sets keep their names, and those of several become parts of one."""
    groups = {name: [each] for (_, name), each in sets.items()}
    if len({source for source, _ in sets}) > 1:
        named = [
            each if name == "validation" else each._replace(source=f"{source}_{name}".lstrip("_"))
            for (source, name), each in sets.items()
        ]
        groups = {"validation": named}
    return {name: dataset for name, group in groups.items() if (dataset := joined(group)) is not None}


def _report(examples: ClassifyExamples) -> None:
    training = [source.table for source in members(examples.train)]
    for name, dataset in examples.by_source.items():
        if dataset.truncated:
            logger.warning(
                "%s: %s of %s (%.1f%%) truncated to %d tokens; the longest has %s.",
                *(name, f"{dataset.truncated:,}", counted(len(dataset), "example")),
                *(100 * dataset.truncated / len(dataset), examples.max_length, f"{dataset.longest:,}"),
            )
        if not training or any(dataset.table is table for table in training):
            continue
        if shared := count_overlap(dataset.table, training):
            logger.warning(
                "%s: %s of %s also in the training set, so the scores will look better than they are.",
                *(name, f"{shared:,}", counted(len(dataset), "example")),
            )
    if absent := [name for name, count in examples.class_counts.items() if not count]:
        listed = ", ".join(absent[:5]) + (", ..." if len(absent) > 5 else "")
        logger.warning("No training example is in %d of the %d classes: %s", len(absent), examples.num_labels, listed)
