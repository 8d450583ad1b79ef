"""`finetune inspect mlm` and `finetune prepare mlm`: the job's examples and their masks, without training."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.data import IGNORE_INDEX
from engines.options import option
from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.console.tokens import highlighted
from finetune.inputs.rows import counted
from finetune.jobs.mlm.flags import MlmJob

if TYPE_CHECKING:
    from engines.objectives.masked_lm.masking import Masked
    from finetune.inputs.mlm.examples import MlmDataset, MlmExamples

_TOKENS_SHOWN = 200


@dataclass(frozen=True, kw_only=True)
class MlmInspection(MlmJob):
    """Show the examples that the job would train on, with the first epoch's masks. No weights are loaded."""

    examples = "finetune inspect mlm --model_name_or_path google-bert/bert-base-uncased --train_file corpus.txt"
    common_flags = ("model_name_or_path", "train_file", "max_length", "line_by_line", "whole_word_mask", "show", "json")

    json: bool = option(False, "Print input_ids and labels as JSON, one line per example.", group="inspect")
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = MlmInspection.parse(argv, "finetune inspect mlm")
    # This imports torch, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.source_inspection import source_table, stream_lines

    tokenizer, examples = _load(job)
    for source, size, all_masked in _masked_by_source(job, examples, tokenizer):
        if job.json:
            for masked in all_masked:
                print(json.dumps(_as_json(masked) | ({"source": source} if source else {})))
            continue
        for number, masked in enumerate(itertools.islice(all_masked, job.show), start=1):
            title = f"Example {number} of {size:,}" + (f" in {source}" if source else "")
            print(printable(f"{title}, with the tokens to predict in [[double brackets]]:"))
            print(_highlighted(masked, tokenizer), end="\n\n")
    if not job.json:
        sources = stream_lines(examples) if job.data.streaming else source_table(examples.train, job.training)
        print(printable("\n".join([*_description(job, examples), *sources])))


def prepare(argv: Sequence[str]) -> None:
    job = MlmJob.parse(argv, "finetune prepare mlm")
    from finetune.jobs.source_inspection import stream_lines

    _, examples = _load(job)
    for name, dataset in examples.by_source().items():
        print(printable(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}"))
    if job.data.streaming:
        print(printable("\n".join(stream_lines(examples))))


def _load(job: MlmJob) -> tuple[Any, "MlmExamples"]:
    from finetune.jobs.mlm.setup import examples_for
    from finetune.modeling.loading import load_config, load_tokenizer

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    return tokenizer, examples_for(job, config, tokenizer)


def _masked_by_source(
    job: MlmJob, examples: "MlmExamples", tokenizer: Any
) -> Iterator[tuple[str, int, Iterator["Masked"]]]:
    """Yield each source's name, its size and its examples, which are numbered through all sources, as in training."""
    from finetune.inputs.mixing import by_source, ranges_of
    from finetune.inputs.mlm.vocabulary import masking_for

    train, masking, seed = examples.train, masking_for(job.masking, tokenizer), job.training.seed
    for source, numbers in zip(by_source(train), ranges_of(train), strict=True):
        yield source, len(numbers), (masking.for_training(train[n]["input_ids"], seed, 0, n) for n in numbers)


def _as_json(masked: "Masked") -> dict[str, Any]:
    labels = np.full_like(masked.input_ids, IGNORE_INDEX)
    labels[masked.positions] = masked.labels
    return {"input_ids": masked.input_ids.tolist(), "labels": labels.tolist()}


def _highlighted(masked: "Masked", tokenizer: Any) -> str:
    """Show tokens and not decoded text, since a mask may hide only a piece of a word."""
    labels = dict(zip(masked.positions.tolist(), tokenizer.convert_ids_to_tokens(masked.labels.tolist()), strict=True))
    shown = []
    for position, token in enumerate(tokenizer.convert_ids_to_tokens(masked.input_ids[:_TOKENS_SHOWN].tolist())):
        if position in labels:
            treatment = {labels[position]: "kept", tokenizer.mask_token: "masked"}.get(token, f"replaced by {token}")
            shown.append(highlighted(f"{labels[position]} ({treatment})"))
        else:
            shown.append(printable(token))
    if more := len(masked.input_ids) - len(shown):
        shown.append(f"... ({counted(more, 'more token')})")
    return " ".join(shown)


def _description(job: MlmJob, examples: "MlmExamples") -> Iterator[str]:
    from finetune.inputs.mixing import members
    from finetune.inputs.tokenising.splits import summed_notes
    from finetune.jobs.source_inspection import part_lines

    yield f"Shape: {', '.join(summed_notes(examples.train)['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    units = "words" if job.masking.whole_word_mask else "tokens"
    yield f"Predicted: {100 * job.masking.mlm_probability:g}% of each example's {units}, chosen anew in each epoch"
    yield from length_histogram(np.concatenate([source.lengths for source in members(examples.train)]))


def _size(datasets: Sequence["MlmDataset"]) -> str:
    tokens = sum(dataset.total_tokens for dataset in datasets)
    return f"{counted(sum(map(len, datasets)), 'example')}, {counted(tokens, 'token')}"
