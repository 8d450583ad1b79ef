"""What `finetune inspect` and `finetune prepare` print for the jobs that train on preference data."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.console.tokens import shown_tokens
from finetune.inputs.chat.report import percentage
from finetune.inputs.rows import counted

if TYPE_CHECKING:
    from finetune.inputs.pairs.dataset import PairDataset
    from finetune.inputs.pairs.examples import PairExamples


def print_inspection(examples: "PairExamples", tokenizer: Any, *, show: int, as_json: bool) -> None:
    train = examples.train
    if as_json:
        for example in train:
            print(json.dumps({name: np.asarray(value).tolist() for name, value in example.items()}))
        return
    legend = "as the model reads it" if train.form == "texts" else "with the trained tokens in [[double brackets]]"
    for number, example in enumerate(itertools.islice(train, min(show, len(train))), start=1):
        print(f"Example {number} of {len(train):,}, {legend}:")
        print(*_example_lines(example, tokenizer), "", sep="\n")
    print(printable("\n".join(_description(examples, tokenizer))))


def print_prepared(examples: "PairExamples") -> None:
    for name, dataset in examples.by_split().items():
        print(f"{name}: {_size(dataset)}, cached in {dataset.table.folder}")


def _example_lines(example: Mapping[str, Any], tokenizer: Any) -> Iterator[str]:
    has_prompt = "prompt_ids" in example
    for key, value in example.items():
        if key.endswith("_ids"):
            text = shown_tokens(value.tolist(), tokenizer, is_trained=has_prompt and key != "prompt_ids")
            yield f"--- {key.removesuffix('_ids')}\n{text}"
        else:
            yield f"--- {key}: {json.dumps(value)}"


def _description(examples: "PairExamples", tokenizer: Any) -> Iterator[str]:
    train, notes = examples.train, examples.train.table.notes

    def share(name: str) -> str:
        return f"{notes[name]:,} of {counted(notes['rows'], 'row')} ({percentage(notes[name], notes['rows'])})"

    yield f"Shape: {', '.join(notes['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(dataset)}"
    yield f"Left out: {share('left_out')}"
    if train.form != "texts":
        yield f"Truncated at {examples.max_length:,} tokens: {share('truncated')}"
        yield f"Stops on: {' '.join(tokenizer.convert_ids_to_tokens(list(examples.stop_token_ids))) or 'no token'}"
    parts = {key.removesuffix("_ids"): lengths for key, lengths in train.part_lengths().items()}
    yield "Mean tokens: " + ", ".join(f"{name} {lengths.mean():,.0f}" for name, lengths in parts.items())
    if "chosen" in parts:
        longer = int((parts["chosen"] > parts["rejected"]).sum())
        yield f"The chosen answer is the longer one in {percentage(longer, len(train))} of the pairs."
    # What --max_length bounds: the prompt and the longer answer.
    prompts = parts.pop("prompt", 0)
    yield from length_histogram(prompts + np.max(list(parts.values()), axis=0))


def _size(dataset: "PairDataset") -> str:
    tokens = counted(dataset.total_tokens, "token")
    if dataset.form != "unpaired":
        return f"{counted(len(dataset), 'pair')}, {tokens}"
    good = dataset.count_desirable()
    return f"{counted(len(dataset), 'example')} ({good:,} desirable, {len(dataset) - good:,} undesirable), {tokens}"
