"""`finetune inspect clm` and `finetune prepare clm`: the job's examples, without training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.options import option
from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.console.tokens import shown_tokens
from finetune.inputs.chat.report import percentage
from finetune.inputs.rows import counted
from finetune.jobs.clm.flags import ClmJob

if TYPE_CHECKING:
    from finetune.inputs.clm.examples import ClmDataset, ClmExamples


@dataclass(frozen=True, kw_only=True)
class ClmInspection(ClmJob):
    """Show the examples that the job would train on. No weights are loaded."""

    examples = "finetune inspect clm --model_name_or_path Qwen/Qwen3-8B --train_file chats.jsonl"
    common_flags = ("model_name_or_path", "train_file", "max_length", "chat_template", "show", "json")

    json: bool = option(False, "Print input_ids and labels as JSON, one line per example.", group="inspect")
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = ClmInspection.parse(argv, "finetune inspect clm")
    # This imports torch, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.source_inspection import first_examples, json_lines, source_table, stream_lines

    tokenizer, examples = _load(job)
    if job.json:
        for line in json_lines(examples.train):
            print(line)
        return
    for title, example in first_examples(examples.train, job.show):
        print(
            f"{title}, with the trained tokens in [[double brackets]]:", _highlighted(example, tokenizer), "", sep="\n"
        )
    sources = stream_lines(examples) if job.data.streaming else source_table(examples.train, job.training)
    print(printable("\n".join([*_description(examples, tokenizer), *sources])))


def prepare(argv: Sequence[str]) -> None:
    job = ClmJob.parse(argv, "finetune prepare clm")
    from finetune.jobs.source_inspection import stream_lines

    _, examples = _load(job)
    for name, dataset in examples.by_source().items():
        print(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}")
    if job.data.streaming:
        print(printable("\n".join(stream_lines(examples))))


def _load(job: ClmJob) -> tuple[Any, "ClmExamples"]:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.clm.setup import examples_for
    from finetune.modeling.rope import load_extended

    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    return tokenizer, examples_for(job, config, tokenizer)


def _description(examples: "ClmExamples", tokenizer: Any) -> Iterator[str]:
    from finetune.inputs.mixing import members
    from finetune.inputs.tokenising.splits import summed_notes
    from finetune.jobs.source_inspection import part_lines

    notes = summed_notes(examples.train)
    yield f"Shape: {', '.join(notes['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    share = f"{notes['truncated']:,} of {counted(notes['rows'], 'row')}"
    yield f"Truncated at {examples.max_length:,} tokens: {share} ({percentage(notes['truncated'], notes['rows'])})"
    yield f"Stops on: {' '.join(tokenizer.convert_ids_to_tokens(list(examples.stop_token_ids))) or 'no token'}"
    yield from length_histogram(np.concatenate([source.lengths for source in members(examples.train)]))


def _size(datasets: Sequence["ClmDataset"]) -> str:
    tokens, targets = sum(each.total_tokens for each in datasets), sum(each.count_targets() for each in datasets)
    trained = f"{targets:,} trained ({percentage(targets, tokens)})"
    return f"{counted(sum(map(len, datasets)), 'example')}, {counted(tokens, 'token')}, {trained}"


def _highlighted(example: Mapping[str, np.ndarray], tokenizer: Any) -> str:
    is_trained = example["labels"] >= 0
    edges = np.flatnonzero(np.diff(is_trained)) + 1
    spans = zip(np.split(example["input_ids"], edges), np.split(is_trained, edges), strict=True)
    return "".join(shown_tokens(ids.tolist(), tokenizer, is_trained=trained[0]) for ids, trained in spans)
