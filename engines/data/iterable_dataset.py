"""Recognises training data that is streamed, and makes a stream of a caller's `datasets.IterableDataset`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import xxhash

from engines.data import datasets_adapter
from engines.data.dataset import CollateFn, Data, as_data, has_shards, unwrap
from engines.data.mixture import Interleaving, Mixture
from engines.data.serialising import serialise
from engines.data.stream import Shard, Stream, StreamData, StreamSample
from engines.data.stream_reader import shard_changed
from engines.errors import UsageError

logger = logging.getLogger(__name__)


def as_training_data(given: Any, name: str, collate_fn: CollateFn | None = None) -> Data:
    """Like `as_data`, but it also accepts a stream, or a mixture of streams."""
    data = unwrap(given, name, collate_fn)
    if isinstance(data, StreamData):
        return data
    mixture = data.dataset if isinstance(data.dataset, Mixture) else Mixture({name: data.dataset}, [1])
    if not any(map(has_shards, mixture.sources.values())):
        return as_data(data, name)
    if mixture.weights is None or not all(map(has_shards, mixture.sources.values())):
        raise UsageError("a mixture with a stream needs a weight for each source, and all of them must be streams.")
    streams = {source: _as_stream(dataset, source) for source, dataset in mixture.sources.items()}
    first_name, first = next(iter(streams.items()))
    sampled = replace(data, dataset=StreamSample(first, first_name))
    return StreamData(**vars(sampled), streams=streams, interleaving=Interleaving(mixture.weights))


def _as_stream(dataset: Any, name: str) -> Stream:
    if isinstance(dataset, Stream):
        return dataset
    if datasets_adapter.is_split_by_node(dataset):
        raise UsageError(
            f"{name} was split with split_dataset_by_node, but the run divides each step among the ranks itself. "
            "Give every rank the whole dataset."
        )
    count = dataset.num_shards
    if count > 1 and datasets_adapter.counts_across_shards(dataset):
        logger.warning(
            "%s uses skip, take or repeat, so it is read as one shard: by one process, and after a resume from its "
            "start. Leave out whole files instead, to avoid that.",
            name,
        )
        count = 1
    return Stream([_IterableShard(dataset, name, index, count) for index in range(count)], identity="")


class _IterableShard(Shard):
    """A position is the number of examples before it, with their checksum. Reaching it means reading them."""

    def __init__(self, dataset: Any, name: str, index: int, count: int) -> None:
        self.name = f"{name}[{index}]"
        self._dataset, self._index, self._count = dataset, index, count

    def read(self, start: Any, verify: bool) -> Iterator[tuple[Any, Any]]:
        examples = self._dataset if self._count == 1 else self._dataset.shard(self._count, self._index)
        skipped, checksum, is_reached = start[0] if start else 0, xxhash.xxh3_64(), start is None
        for number, example in enumerate(examples):
            position = [number, checksum.hexdigest()]
            checksum.update(serialise(example))
            is_reached = is_reached or position == start
            if number >= skipped:
                if verify and not is_reached:
                    break
                yield example, position
        if verify and not is_reached:
            raise shard_changed(self)
