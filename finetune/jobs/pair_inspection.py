"""What `finetune inspect` and `finetune prepare` print for the jobs that train on preference data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from engines.settings import Settings
from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.console.tokens import shown_tokens
from finetune.inputs.chat.report import percentage
from finetune.inputs.mixing import members
from finetune.inputs.pairs.dataset import PairDataset
from finetune.inputs.pairs.examples import PairExamples
from finetune.inputs.rows import counted
from finetune.inputs.tokenising.splits import summed_notes
from finetune.jobs.source_inspection import first_examples, json_lines, part_lines, source_table


def print_inspection(examples: PairExamples, tokenizer: Any, settings: Settings, *, show: int, as_json: bool) -> None:
    train = examples.train
    if as_json:
        for line in json_lines(train):
            print(line)
        return
    is_scored = members(train)[0].form == "texts"
    legend = "as the model reads it" if is_scored else "with the trained tokens in [[double brackets]]"
    for title, example in first_examples(train, show):
        print(f"{title}, {legend}:", *_example_lines(example, tokenizer), "", sep="\n")
    print(printable("\n".join([*_description(examples, tokenizer), *source_table(train, settings)])))


def print_prepared(examples: PairExamples) -> None:
    for name, dataset in examples.by_source().items():
        print(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}")


def _example_lines(example: Mapping[str, Any], tokenizer: Any) -> Iterator[str]:
    has_prompt = "prompt_ids" in example
    for key, value in example.items():
        if key.endswith("_ids"):
            text = shown_tokens(value.tolist(), tokenizer, is_trained=has_prompt and key != "prompt_ids")
            yield f"--- {key.removesuffix('_ids')}\n{text}"
        else:
            yield f"--- {key}: {json.dumps(value)}"


def _description(examples: PairExamples, tokenizer: Any) -> Iterator[str]:
    sources, notes = members(examples.train), summed_notes(examples.train)

    def share(name: str) -> str:
        return f"{notes[name]:,} of {counted(notes['rows'], 'row')} ({percentage(notes[name], notes['rows'])})"

    yield f"Shape: {', '.join(notes['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    yield f"Left out: {share('left_out')}"
    if sources[0].form != "texts":
        yield f"Truncated at {examples.max_length:,} tokens: {share('truncated')}"
        yield f"Stops on: {' '.join(tokenizer.convert_ids_to_tokens(list(examples.stop_token_ids))) or 'no token'}"
    by_source = [source.part_lengths() for source in sources]
    parts = {key.removesuffix("_ids"): np.concatenate([own[key] for own in by_source]) for key in by_source[0]}
    yield "Mean tokens: " + ", ".join(f"{name} {lengths.mean():,.0f}" for name, lengths in parts.items())
    if "chosen" in parts:
        longer = int((parts["chosen"] > parts["rejected"]).sum())
        yield f"The chosen answer is the longer one in {percentage(longer, len(examples.train))} of the pairs."
    # What --max_length bounds: the prompt and the longer answer.
    prompts = parts.pop("prompt", 0)
    yield from length_histogram(prompts + np.max(list(parts.values()), axis=0))


def _size(datasets: Sequence[PairDataset]) -> str:
    size, tokens = sum(map(len, datasets)), counted(sum(each.total_tokens for each in datasets), "token")
    if datasets[0].form != "unpaired":
        return f"{counted(size, 'pair')}, {tokens}"
    good = sum(each.count_desirable() for each in datasets)
    return f"{counted(size, 'example')} ({good:,} desirable, {size - good:,} undesirable), {tokens}"
