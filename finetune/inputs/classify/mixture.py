"""A classifier's sources, each read as a corpus of its own, with the classes of them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engines.errors import UsageError
from finetune.inputs.classify.corpus import Corpus, DataSchema, RowScan
from finetune.inputs.classify.sources import open_sources
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.labels.shared_classes import shared_label_spaces
from finetune.inputs.rows import Notices
from finetune.inputs.sources import Source, all_sources, refuse_shared_files


class SourceCorpus(NamedTuple):
    source: Source[ClassifyDataOptions]
    corpus: Corpus


def open_corpora(
    options: ClassifyDataOptions,
    cache_dir: str | None,
    notices: Notices,
    *,
    trained: DataSchema | None = None,
    trains: bool = True,
) -> list[SourceCorpus]:
    """Unless the run `trains`, a source's training data is kept only if validation rows are held out of it."""
    opened = [(source, open_sources(source.options, cache_dir, source.splits)) for source in all_sources(options)]
    refuse_shared_files((source, splits.train.files) for source, splits in opened if splits.train)
    evaluates = any(splits.validation or splits.test or s.options.validation_split_percentage for s, splits in opened)
    corpora = []
    for source, splits in opened:
        is_unused = not trains and evaluates and not source.options.validation_split_percentage
        used = replace(splits, train=None) if is_unused else splits
        if used.train or used.validation or used.test or len(opened) == 1:
            corpora.append(SourceCorpus(source, Corpus(source.options, used, notices, trained)))
    return corpora


def is_mixture(corpora: Sequence[SourceCorpus]) -> bool:
    return any(source.name for source, _ in corpora)


def shared_scans(corpora: Sequence[SourceCorpus], model_labels: Sequence[str] = ()) -> list[RowScan]:
    """Read all the sources' labels, and give each corpus its columns and the classes that they share."""
    defining = {source.name: corpus.label_scan(model_labels) for source, corpus in corpora if source.name}
    first = next(iter(defining))
    for name, (columns, _) in defining.items():
        if len(columns.texts) != len(defining[first][0].texts):
            raise UsageError(f"{name} gives {columns}, but {first} gives {defining[first][0]}. A model takes one kind.")
    common, spaces = shared_label_spaces([scan for _, scan in defining.values()], model_labels)
    scans = {name: RowScan(defining[name][0], space) for name, space in zip(defining, spaces, strict=True)}
    return [
        scans[source.name] if source.name else RowScan(corpus.columns_like(scans[first].columns), common)
        for source, corpus in corpora
    ]


def with_scans(corpora: Sequence[SourceCorpus], scans: Sequence[RowScan]) -> list[SourceCorpus]:
    return [
        SourceCorpus(source, replace(corpus, shared=scan))
        for (source, corpus), scan in zip(corpora, scans, strict=True)
    ]
