"""What `finetune inspect` and `finetune prepare` say of a mixture's sources and of the parts of a validation set."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engines.data.mixture import Mixture
from engines.data.parts import parts_of
from engines.reporting.sources import planned_sources
from engines.settings import DEFAULT_GLOBAL_BATCH_SIZE, Settings
from finetune.inputs.mixing import by_source, mixed
from finetune.inputs.rows import counted, listed
from finetune.inputs.sources import Source

_COLUMNS = {
    "size": ("Examples", "{:,}"),
    "size_tokens": ("Tokens", "{:,}"),
    "share": ("Share", "{:.1%}"),
    "examples": ("Trained on", "{:,}"),
    "epochs": ("Repeats", "{:,.2f}"),
}


def json_lines(train: Any) -> Iterator[str]:
    """Yield each example, with its source's name in a mixture. Each source comes once, in its own order."""
    for source, dataset in by_source(train).items():
        origin = {"source": source} if source else {}
        for example in dataset:
            yield json.dumps({name: np.asarray(value).tolist() for name, value in example.items()} | origin)


def first_examples(train: Any, count: int) -> Iterator[tuple[str, Any]]:
    """Yield the first examples of each source, each with a title."""
    for source, dataset in by_source(train).items():
        for index in range(min(count, len(dataset))):
            yield f"Example {index + 1} of {len(dataset):,}" + (f" in {source}" if source else ""), dataset[index]


def source_table(train: Any, settings: Settings) -> Iterator[str]:
    """Yield a table of what the run would take from each source, or nothing if `train` is no mixture."""
    if not isinstance(train, Mixture):
        return
    examples, duration = _planned(len(train), settings)
    sources = planned_sources(train, examples)
    keys = [key for key in _COLUMNS if all(key in source for source in sources.values())]
    rows = [["Source", *(_COLUMNS[key][0] for key in keys)]]
    rows += [[name, *(_COLUMNS[key][1].format(source[key]) for key in keys)] for name, source in sources.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"Sources, in {duration}:"
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def size_table(sizes: Sequence[tuple[Source[Any], int]], settings: Settings) -> Iterator[str]:
    """The same for sources of which only the number of examples is known."""
    return source_table(mixed([source for source, _ in sizes], [range(size) for _, size in sizes]), settings)


def stream_lines(examples: Any) -> Iterator[str]:
    """Yield a description of the streams of a run with --streaming."""
    streams = examples.streams
    yield "The training examples above are only a sample: the first of each stream's last shard. The streams are:"
    for (name, stream), share in zip(streams.sources.items(), streams.shares, strict=True):
        shards = listed([shard.name for shard in stream.shards], 3)
        yield f"  {name}: {counted(len(stream.shards), 'shard')} ({shards}), {share:.1%} of the examples"


def part_lines(split: str, dataset: Any) -> Iterator[str]:
    """Yield a line for each part that gets a loss of its own."""
    for name, examples in parts_of(dataset).items():
        yield f"  {'test' if split == 'test' else 'eval'}_{name}_loss: {counted(len(examples), 'example')}"


def _planned(size: int, settings: Settings) -> tuple[int, str]:
    """How many examples the run trains on, and that duration in words."""
    if settings.max_steps <= 0:
        epochs = settings.num_train_epochs
        return math.ceil(epochs * size), f"{epochs:g} epoch{'s' * (epochs != 1)}"
    is_per_device = settings.per_device_train_batch_size or settings.gradient_accumulation_steps
    if settings.global_batch_size is None and is_per_device:
        return size, "one epoch, since the size of a step depends on the ranks"
    batch_size = settings.global_batch_size or DEFAULT_GLOBAL_BATCH_SIZE
    # The last step of an epoch may be short.
    steps_per_epoch = max(size // batch_size, 1) if settings.dataloader_drop_last else math.ceil(size / batch_size)
    epochs, steps = divmod(settings.max_steps, steps_per_epoch)
    return epochs * min(steps_per_epoch * batch_size, size) + steps * batch_size, counted(settings.max_steps, "step")
