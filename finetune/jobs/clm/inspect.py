"""`finetune inspect clm` and `finetune prepare clm`: the job's examples, without the job."""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.errors import UsageError
from engines.system.terminal import printable
from finetune.console.histogram import length_histogram
from finetune.inputs.chat.report import percentage
from finetune.inputs.rows import counted
from finetune.jobs.clm.flags import ClmJob, parse_clm_job

if TYPE_CHECKING:
    from finetune.inputs.clm.examples import ClmDataset, ClmExamples

_INSPECT = "finetune inspect clm"
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
_TOKENS_AT_EACH_END = 150


def main(argv: Sequence[str]) -> None:
    view, job_flags = _view(argv)
    tokenizer, examples = _load(parse_clm_job(job_flags, _INSPECT))
    if view.json == "true":
        for example in examples.train:
            print(json.dumps({name: values.tolist() for name, values in example.items()}))
        return
    for line in _shown_examples(examples.train, tokenizer, view.show):
        print(line)
    print(printable("\n".join(_description(examples, tokenizer))))


def prepare(argv: Sequence[str]) -> None:
    _, examples = _load(parse_clm_job(argv, "finetune prepare clm"))
    for name, dataset in examples.by_split().items():
        print(f"{name}: {_size(dataset)}, cached in {dataset.table.folder}")


def _view(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """This command's own flags, and the rest, which are the job's."""
    parser = argparse.ArgumentParser(
        _INSPECT,
        usage="%(prog)s [--json] [--show N] [the job's flags, which follow]",
        description="Show the examples that the job would train on. No weights are loaded.",
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument(
        "--json",
        nargs="?",
        type=str.lower,
        choices=("true", "false"),
        const="true",
        help="Print input_ids and labels, a line for each example.",
    )
    parser.add_argument("--show", type=int, default=3, metavar="N", help="The examples to show. Default: 3.")
    try:
        view, job_flags = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UsageError(f"{error}.") from error
    if view.show < 0:
        raise UsageError(f"--show must be at least 0, not {view.show}.")
    if {"-h", "--help"}.intersection(job_flags):
        print(parser.format_help())
    return view, job_flags


def _load(job: ClmJob) -> tuple[Any, "ClmExamples"]:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.inputs.clm.examples import load_clm_examples
    from finetune.modeling.loading import load_config, load_tokenizer, position_limit

    limit = position_limit(load_config(job.model))
    tokenizer = load_tokenizer(job.model)
    return tokenizer, load_clm_examples(
        job.data, tokenizer, model_limit=limit, cache_dir=job.model.cache_dir, seed=job.training.seed
    )


def _shown_examples(train: "ClmDataset", tokenizer: Any, count: int) -> Iterator[str]:
    for number, example in enumerate(itertools.islice(train, min(count, len(train))), start=1):
        yield f"Example {number} of {len(train):,}, with the trained tokens in [[double brackets]]:"
        yield _highlighted(example, tokenizer)
        yield ""


def _description(examples: "ClmExamples", tokenizer: Any) -> Iterator[str]:
    train, notes = examples.train, examples.train.table.notes
    yield f"Shape: {', '.join(notes['shapes'])}"
    for name, dataset in examples.by_split().items():
        yield f"{name.capitalize()}: {_size(dataset)}"
    share = f"{notes['truncated']:,} of {counted(notes['rows'], 'row')}"
    yield f"Truncated at {examples.max_length:,} tokens: {share} ({percentage(notes['truncated'], notes['rows'])})"
    yield f"Stops on: {' '.join(tokenizer.convert_ids_to_tokens(list(examples.stop_token_ids))) or 'no token'}"
    yield from length_histogram(train.lengths)


def _size(dataset: "ClmDataset") -> str:
    tokens, targets = int(dataset.lengths.sum()), dataset.count_targets()
    trained = f"{targets:,} trained ({percentage(targets, tokens)})"
    return f"{counted(len(dataset), 'example')}, {counted(tokens, 'token')}, {trained}"


def _highlighted(example: Mapping[str, np.ndarray], tokenizer: Any) -> str:
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    opening, closing = (f"{_GREEN}[[", f"]]{_PLAIN}") if is_coloured else ("[[", "]]")
    is_trained = example["labels"] >= 0
    edges = np.flatnonzero(np.diff(is_trained)) + 1
    pieces = []
    for ids, trained in zip(np.split(example["input_ids"], edges), np.split(is_trained, edges), strict=True):
        text = printable(_abridged(ids.tolist(), tokenizer))
        pieces.append(opening + text + closing if trained[0] else text)
    return "".join(pieces)


def _abridged(ids: list[int], tokenizer: Any) -> str:
    """A run of tokens as text. Faults show at the ends of a run, so a long one loses its middle."""
    if len(ids) <= 3 * _TOKENS_AT_EACH_END:
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    head, tail = (_abridged(end, tokenizer) for end in (ids[:_TOKENS_AT_EACH_END], ids[-_TOKENS_AT_EACH_END:]))
    return f"{head} ... ({len(ids) - 2 * _TOKENS_AT_EACH_END:,} more tokens) ... {tail}"
