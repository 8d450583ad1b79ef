"""`finetune inspect classify` and `finetune prepare classify`: the job's examples, without training."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.terminal import printable
from finetune.inputs.classify.corpus import RowScan
from finetune.inputs.classify.mixture import SourceCorpus, is_mixture, open_corpora, shared_scans, with_scans
from finetune.inputs.rows import Notices, counted
from finetune.jobs.classify.flags import ClassifyJob

# numpy and transformers are imported inside functions, so that `--help` and `--json` start at once.
if TYPE_CHECKING:
    from finetune.inputs.classify.examples import ClassifyExamples

_CHARACTERS_SHOWN = 400


@dataclass(frozen=True, kw_only=True)
class ClassifyInspection(ClassifyJob):
    """Show the examples that the job would train on. No weights are loaded, and only lengths need a model."""

    examples = "finetune inspect classify --train_file tickets.csv"
    common_flags = ("train_file", "text_columns", "label_column", "model_name_or_path", "max_length", "show", "json")
    needs_model = False

    json: bool = option(False, "Print text and label as JSON, one line per training example.", group="inspect")
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)

    def __post_init__(self) -> None:
        check_options(self)


def main(argv: Sequence[str]) -> None:
    job = ClassifyInspection.parse(argv, "finetune inspect classify")
    # Tokenising makes the same guesses and gives the same warnings, and they should be shown once.
    tokenised = _tokenised(job) if job.model.model_name_or_path and not job.json else None
    corpora = open_corpora(job.data, job.model.cache_dir, Notices(silent=tokenised is not None))
    if is_mixture(corpora):
        corpora = with_scans(corpora, shared_scans(corpora))
    scans = {source.name: corpus.scan(job.training.seed) for source, corpus in corpora}
    if job.json:
        _print_json(corpora, scans)
        return
    sizes: dict[str, int] = {}
    lines = [line for each in corpora for line in _description(each, scans[each.source.name], job.show, sizes)]
    lines += _lengths(tokenised, job) if tokenised else _without_lengths(corpora, sizes, job)
    print(printable("\n".join(lines)))


def prepare(argv: Sequence[str]) -> None:
    examples = _tokenised(ClassifyJob.parse(argv, "finetune prepare classify"))
    for name, dataset in examples.by_source.items():
        size = f"{counted(len(dataset), 'example')}, {counted(dataset.total_tokens, 'token')}"
        print(f"{name}: {size}, cached in {dataset.table.folder}")


def _print_json(corpora: Sequence[SourceCorpus], scans: Mapping[str, RowScan]) -> None:
    training = [(source.name, corpus, corpus.train) for source, corpus in corpora if corpus.train is not None]
    if not training:
        raise UsageError("--json prints the training examples, and none are named. Pass --train_file.")
    for name, corpus, train in training:
        origin = {"source": name} if len(training) > 1 else {}
        for text, target, _ in corpus.examples(train, scans[name]):
            print(json.dumps({"text": text, "label": scans[name].labels.shown(target), **origin}))


def _tokenised(job: ClassifyJob) -> "ClassifyExamples":
    from finetune.jobs.classify.setup import examples_for
    from finetune.modeling.loading import load_config, load_tokenizer

    return examples_for(job, load_config(job.model), load_tokenizer(job.model))


def _description(own: SourceCorpus, scan: RowScan, count: int, train_sizes: dict[str, int]) -> Iterator[str]:
    """Describe one source, and add the number of its training examples to `train_sizes`."""
    from finetune.console.histogram import bar_chart

    (source, corpus), labels = own, scan.labels
    of_source = f" ({source.name})" if source.name else ""
    parts = {"train": corpus.train, **corpus.validation, "test": corpus.labelled_test(scan)}
    shown = next((part for part in parts.values() if part is not None), None)
    examples = corpus.examples(shown, scan) if shown else ()
    for text, target, place in islice(examples, count):
        yield f"{place}: {labels.shown(target)!r}"
        # Shown as Python literals, so that extra spaces show and control characters cannot reach the terminal.
        for side in text:
            ellipsis = "..." if len(side) > _CHARACTERS_SHOWN else ""
            yield f"  {side[:_CHARACTERS_SHOWN]!r}{ellipsis}"
        yield ""
    yield f"Shape{of_source}: {labels.problem_type}, {scan.columns}"
    for name, part in parts.items():
        if part is None:
            continue
        size, classes, low, high = 0, dict.fromkeys(labels.names, 0), math.inf, -math.inf
        for example in corpus.examples(part, scan):
            size += 1
            label = labels.shown(example.target)
            if isinstance(label, float):
                low, high = min(low, label), max(high, label)
            elif isinstance(label, str):
                classes[label] += 1
            else:
                for each in label:
                    classes[each] += 1
        values = "" if classes else f", with values from {low:g} to {high:g}"
        yield f"{name.capitalize()}{of_source}: {counted(size, 'example')}{values}"
        yield from bar_chart(classes)
        if name == "train":
            train_sizes[source.name] = size


def _lengths(examples: "ClassifyExamples", job: ClassifyJob) -> Iterator[str]:
    import numpy as np

    from finetune.console.histogram import length_histogram
    from finetune.inputs.mixing import members
    from finetune.jobs.source_inspection import source_table

    datasets = members(next(iter(examples.sets.values())))
    if examples.max_length is not None:
        truncated, size = sum(each.truncated for each in datasets), sum(map(len, datasets))
        share = f"{truncated:,} of {counted(size, 'example')} ({truncated / size:.1%})"
        yield f"Truncated at {examples.max_length:,} tokens: {share}"
    yield from length_histogram(np.concatenate([each.lengths for each in datasets]))
    yield from source_table(examples.train, job.training)


def _without_lengths(corpora: Sequence[SourceCorpus], sizes: Mapping[str, int], job: ClassifyJob) -> Iterator[str]:
    if len(sizes) > 1:
        from finetune.jobs.source_inspection import size_table

        yield from size_table([(source, sizes[source.name]) for source, _ in corpora if source.name], job.training)
    yield "Pass --model_name_or_path to see the lengths in tokens."
