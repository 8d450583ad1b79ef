"""`finetune inspect seq2seq` and `finetune prepare seq2seq`: the job's examples, without training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.options import option
from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.console.tokens import shown_tokens
from finetune.inputs.chat.report import percentage
from finetune.inputs.rows import counted
from finetune.jobs.seq2seq.flags import Seq2SeqJob

if TYPE_CHECKING:
    from finetune.inputs.seq2seq.examples import MaxLengths, Seq2SeqDataset
    from finetune.inputs.tokenising.splits import Examples


@dataclass(frozen=True, kw_only=True)
class Seq2SeqInspection(Seq2SeqJob):
    """Show the sources and targets that the job would train on. No weights are loaded."""

    examples = "finetune inspect seq2seq --model_name_or_path google-t5/t5-small --train_file articles.jsonl"
    common_flags = ("model_name_or_path", "train_file", "source_prefix", "source_lang", "target_lang", "show", "json")

    json: bool = option(
        False, "Print input_ids, labels and the target's text as JSON, one line per example.", group="inspect"
    )
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = Seq2SeqInspection.parse(argv, "finetune inspect seq2seq")
    # These import torch, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.seq2seq import setup
    from finetune.jobs.source_inspection import first_examples, json_lines, source_table

    config, tokenizer = setup.load(job)
    examples = setup.examples_for(job, config, tokenizer)
    if job.json:
        for line in json_lines(examples.train):
            print(line)
        return
    for title, example in first_examples(examples.train, job.show):
        source, target = setup.source_and_target(example)
        print(f"{title}, with the target in [[double brackets]]:")
        print(shown_tokens(source, tokenizer, is_trained=False))
        print(shown_tokens(target, tokenizer, is_trained=True), end="\n\n")
    lines = [*_description(examples, setup.max_lengths(job, config)), *source_table(examples.train, job.training)]
    print(printable("\n".join(lines)))


def prepare(argv: Sequence[str]) -> None:
    job = Seq2SeqJob.parse(argv, "finetune prepare seq2seq")
    from finetune.jobs.seq2seq import setup

    for name, dataset in setup.examples_for(job, *setup.load(job)).by_source().items():
        print(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}")


def _description(examples: "Examples[Any]", longest: "MaxLengths") -> Iterator[str]:
    from finetune.inputs.mixing import members
    from finetune.inputs.tokenising.splits import summed_counts, summed_notes
    from finetune.jobs.source_inspection import part_lines

    notes, counts = summed_notes(examples.train), summed_counts(examples.train)
    yield f"Shape: {', '.join(notes['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    sources = np.concatenate([each.source_lengths() for each in members(examples.train)])
    targets = np.concatenate([each.lengths for each in members(examples.train)]) - sources
    for name, lengths, limit in (("sources", sources, longest.source), ("targets", targets, longest.target)):
        truncated, rows = counts[f"truncated_{name}"], notes["rows"]
        share = f"{truncated:,} of {counted(rows, 'row')} ({percentage(truncated, rows)})"
        yield f"{name.capitalize()} truncated at {limit:,} tokens: {share}"
        yield from length_histogram(lengths)


def _size(datasets: Sequence["Seq2SeqDataset"]) -> str:
    sources = sum(int(each.source_lengths().sum()) for each in datasets)
    targets = sum(each.total_tokens for each in datasets) - sources
    examples = counted(sum(map(len, datasets)), "example")
    return f"{examples}, {counted(sources, 'source token')}, {counted(targets, 'target token')}"
