"""`finetune inspect tag` and `finetune prepare tag`: the job's examples, without training."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engines.errors import UsageError
from engines.options import option
from engines.system.terminal import printable
from finetune.inputs.rows import counted
from finetune.jobs.tag.flags import TagJob

if TYPE_CHECKING:
    from finetune.inputs.tag.examples import TagExamples

_TAGS_LISTED = 60


@dataclass(frozen=True, kw_only=True)
class TagInspection(TagJob):
    """Show the examples that the job would train on, with their tags in place. No weights are loaded."""

    examples = "finetune inspect tag --model_name_or_path google-bert/bert-base-cased --train_file train.conll"
    common_flags = ("model_name_or_path", "train_file", "text_column", "label_column", "max_length", "show", "json")

    json: bool = option(False, "Print the token ids and their labels as JSON, one line per example.", group="inspect")
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = TagInspection.parse(argv, "finetune inspect tag")
    if not job.classifier.do_train:
        raise UsageError("there is no training data to inspect. Name the file with --train_file, and --do_train true.")
    examples = _load(job)
    from finetune.jobs.source_inspection import first_examples, json_lines, source_table

    if job.json:
        for line in json_lines(examples.train):
            print(line)
        return
    for title, example in first_examples(examples.train, job.show):
        print(f"{title}, with each word's tag after it, unless that is O:", _tagged(example, examples), "", sep="\n")
    print(printable("\n".join([*_description(examples), *source_table(examples.train, job.training)])))


def prepare(argv: Sequence[str]) -> None:
    examples = _load(TagJob.parse(argv, "finetune prepare tag"))
    from finetune.inputs.mixing import labelled_members

    for name, dataset in labelled_members(examples.by_split()).items():
        print(f"{name}: {_size([dataset])}, cached in {dataset.table.folder}")


def _load(job: TagJob) -> "TagExamples":
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.tag.setup import examples_for
    from finetune.modeling.loading import load_config, load_tokenizer

    return examples_for(job, load_config(job.model), load_tokenizer(job.model))


def _tagged(example: Mapping[str, Any], examples: "TagExamples") -> str:
    """The text as the model reads it. Words that another window tags come without their tags."""
    from engines.objectives.tagging.entities import OUTSIDE
    from finetune.console.tokens import shown_tokens

    ids, starts, tokenizer = example["input_ids"].tolist(), example["word_starts"].tolist(), examples.encoder.tokenizer
    parts = [shown_tokens(ids[: starts[0]], tokenizer, is_trained=False)]
    for (start, stop), end in zip(itertools.pairwise([*starts, len(ids)]), example["word_ends"], strict=True):
        tag, word = examples.tags[example["labels"][start]], shown_tokens(ids[start:end], tokenizer, is_trained=False)
        parts += [word if tag == OUTSIDE else f"[[{word.strip()} {printable(tag)}]]"]
        parts += [shown_tokens(ids[end:stop], tokenizer, is_trained=False)]
    return " ".join(filter(None, map(str.strip, parts)))


def _description(examples: "TagExamples") -> Iterator[str]:
    import numpy as np

    from finetune.console.histogram import length_histogram
    from finetune.inputs.mixing import members
    from finetune.jobs.source_inspection import part_lines

    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(members(dataset))}"
        yield from part_lines(name, dataset)
    encoder, counts = examples.encoder, examples.tag_counts()
    yield f"Windows: at most {encoder.max_length:,} tokens, of which {encoder.stride:,} are shared with the next"
    yield f"{counted(len(counts), 'tag')}, by number, with the words that have each:"
    width = max(map(len, counts))
    for number, (tag, count) in enumerate(itertools.islice(counts.items(), _TAGS_LISTED)):
        yield f"  {number:>3}  {tag:<{width}}  {count:>9,}"
    if len(counts) > _TAGS_LISTED:
        yield f"  and {len(counts) - _TAGS_LISTED:,} more"
    yield from length_histogram(np.concatenate([np.asarray(source.lengths) for source in members(examples.train)]))


def _size(datasets: Sequence[Any]) -> str:
    texts, windows = sum(dataset.count_texts() for dataset in datasets), sum(map(len, datasets))
    size = counted(texts, "text") + (f" in {windows:,} windows" if windows > texts else "")
    return f"{size}, {counted(sum(dataset.total_tokens for dataset in datasets), 'token')}"
