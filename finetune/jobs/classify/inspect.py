"""`finetune inspect classify` and `finetune prepare classify`: the job's examples, without training."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.terminal import printable
from finetune.inputs.classify.corpus import Corpus, RowScan
from finetune.inputs.classify.sources import open_sources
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
    corpus = Corpus(job.data, open_sources(job.data, job.model.cache_dir), Notices(silent=tokenised is not None))
    scan = corpus.scan(job.training.seed)
    if job.json:
        if corpus.train is None:
            raise UsageError("--json prints the training examples, and none are named. Pass --train_file.")
        for text, target, _ in corpus.examples(corpus.train, scan):
            print(json.dumps({"text": text, "label": scan.labels.shown(target)}))
        return
    lines = list(_description(corpus, scan, job.show))
    lines += _lengths(tokenised) if tokenised else ["Pass --model_name_or_path to see the lengths in tokens."]
    print(printable("\n".join(lines)))


def prepare(argv: Sequence[str]) -> None:
    job = ClassifyJob.parse(argv, "finetune prepare classify")
    for name, dataset in _tokenised(job).sets.items():
        size = f"{counted(len(dataset), 'example')}, {counted(dataset.total_tokens, 'token')}"
        print(f"{name}: {size}, cached in {dataset.table.folder}")


def _tokenised(job: ClassifyJob) -> "ClassifyExamples":
    from finetune.jobs.classify.setup import examples_for
    from finetune.modeling.loading import load_config, load_tokenizer

    return examples_for(job, load_config(job.model), load_tokenizer(job.model))


def _description(corpus: Corpus, scan: RowScan, count: int) -> Iterator[str]:
    from finetune.console.histogram import bar_chart

    labels = scan.labels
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
    yield f"Shape: {labels.problem_type}, {scan.columns}"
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
        yield f"{name.capitalize()}: {counted(size, 'example')}{values}"
        yield from bar_chart(classes)


def _lengths(examples: "ClassifyExamples") -> Iterator[str]:
    from finetune.console.histogram import length_histogram

    dataset = next(iter(examples.sets.values()))
    if examples.max_length is not None:
        share = f"{dataset.truncated:,} of {counted(len(dataset), 'example')} ({dataset.truncated / len(dataset):.1%})"
        yield f"Truncated at {examples.max_length:,} tokens: {share}"
    yield from length_histogram(dataset.lengths)
