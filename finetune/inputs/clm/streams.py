"""A causal language model's training data as streams, with a sample of each for what the job must know in advance."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from engines.data.mixture import Mixture
from engines.data.stream import Stream
from engines.errors import UsageError
from finetune.inputs.cache.table import Table
from finetune.inputs.clm.examples import (
    ClmDataset,
    clm_max_length,
    keep_template_if_used,
    split_loader,
    template_for,
)
from finetune.inputs.clm.options import ClmDataOptions, TextDataOptions
from finetune.inputs.clm.preprocessing import ClmPreprocessor, Preprocessor
from finetune.inputs.clm.shards import ClmShard, Tokenising, shard_split
from finetune.inputs.mixing import mixed
from finetune.inputs.readers.paths import resolve
from finetune.inputs.readers.split import reading_identity
from finetune.inputs.sources import Source, refuse_shared_files, training_sources
from finetune.inputs.streaming.listing import Listing, list_files
from finetune.inputs.streaming.log import StreamLog
from finetune.inputs.streaming.rows import EmptyShard
from finetune.inputs.tokenising.splits import D, Examples, SplitLoader, stop_token_ids

logger = logging.getLogger(__name__)

# The order of the examples depends on these three, so changing them would restart the streams of existing checkpoints.
_WINDOW_TOKENS = 1 << 24
_MAX_WINDOW = 16_384
_MIN_WINDOW = 16
_SAMPLE_TOKENS = 1 << 21
_MAX_SAMPLE = 1024


@dataclass(frozen=True)
class StreamedExamples(Examples[D]):
    """`train` holds only the sample of each source."""

    streams: Mixture
    logs: Sequence[StreamLog]


def load_clm_streams(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> StreamedExamples[ClmDataset]:
    """As `load_clm_examples`, but the training files are only listed and sampled."""
    max_length, template = clm_max_length(options.max_length, model_limit), template_for(options, tokenizer)
    loader = split_loader(options, tokenizer, template, max_length, cache_dir)
    examples = load_streams(loader, ClmPreprocessor(options, tokenizer, max_length, template), seed)
    keep_template_if_used(template, tokenizer, options, examples.train, examples.validation, examples.test)
    return examples


def load_streams(loader: SplitLoader[Any, D], preprocessor: Preprocessor[Any], seed: int) -> StreamedExamples[D]:
    """Each source gets a copy of `preprocessor` with its own options."""
    options, cache_dir, max_length = loader.options, loader.cache_dir, preprocessor.max_length
    sources = training_sources(options)
    if len(sources) > 1 and sources[0].weight is None:
        raise UsageError("streams have no sizes to mix them by. Pass --train_weights, or give each dataset a weight.")
    listings = [list_files(source.options, cache_dir) for source in sources]
    if len(sources) > 1:
        refuse_shared_files(zip(sources, (listing.local_paths() for listing in listings), strict=True))

    samples, streams, logs = [], {}, []
    for source, listing in zip(sources, listings, strict=True):
        log = StreamLog(source.name)
        sample = _sample(source, listing, loader, max_length, log)
        own = replace(preprocessor, options=source.options)
        shared = Tokenising(own, listing.lines_are_rows, frozenset(sample.notes["stop_ids"]), log)
        identity = _identity(shared, uses_template=sample.notes["uses_template"])
        window = min(max(_WINDOW_TOKENS // max_length, _MIN_WINDOW), _MAX_WINDOW)
        shards = [ClmShard(file, shared) for file in listing.files]
        streams[source.name] = Stream(shards, identity, window, sample.notes["holds_blocks"])
        samples.append(loader.dataset(sample))
        logs.append(log)

    train = mixed(sources, samples)
    validation, test = loader.for_scoring(seed)
    _warn_of_evaluated_shards(options, listings)
    mixture = Mixture(streams, [source.weight or 1 for source in sources])
    return StreamedExamples(train, validation, test, stop_token_ids(train), max_length, mixture, logs)


@contextmanager
def training_data(examples: Examples[D]) -> Iterator[D | Mixture]:
    """Give the data to train on. What became of a stream's rows is known, and logged, only when the block ends."""
    if not isinstance(examples, StreamedExamples):
        yield examples.train
        return
    try:
        yield examples.streams
    finally:
        for log in examples.logs:
            log.log_summary()


def _sample(
    source: Source[Any],
    listing: Listing,
    loader: SplitLoader[Any, Any],
    max_length: int,
    log: StreamLog,
) -> Table:
    """The first examples of the last shard that has rows. The last shard is read last, so a resume still needs it."""
    tables = loader.tables_for(replace(source.options, preprocessing_num_workers=1))
    limit = min(max(_SAMPLE_TOKENS // max_length, _MIN_WINDOW), _MAX_SAMPLE)
    for file in reversed(listing.files):
        try:
            table = tables.table(shard_split(file, source.options, listing.lines_are_rows), limit, loader.cache_dir)
        except EmptyShard:
            continue
        log.count_as_said(str(file), (text for *_, text in table.notes["messages"]), table.notes["notices"])
        return table
    raise UsageError(f"{listing.files[0]} has no rows of data, and nor has any other file of its stream.")


def _identity(shared: Tokenising, *, uses_template: bool) -> str:
    """Unlike a key in the cache, it must survive an upgrade of this package or of the tokenizer's library."""
    preprocessor, tokenizer = shared.preprocessor, shared.preprocessor.tokenizer
    template = preprocessor.template if uses_template else None
    inputs = {
        **preprocessor.flags,
        **reading_identity(preprocessor.options),
        "lines_are_rows": shared.lines_are_rows,
        "max_length": preprocessor.max_length,
        "vocabulary": [tokenizer.get_vocab(), tokenizer.eos_token_id],
        "template": template and [template.source, template.kwargs],
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def _warn_of_evaluated_shards(options: TextDataOptions, listings: Sequence[Listing]) -> None:
    """A glob easily takes in the shard that was set aside."""
    for flag in ("validation_file", "test_file"):
        paths = resolve(getattr(options, flag), flag=f"--{flag}", any_suffix=bool(options.file_format))
        names, real = {path.name for path in paths}, {path.resolve() for path in paths}
        for file in (file for listing in listings for file in listing.files if file.name in names):
            if Path(str(file)).resolve() in real:
                logger.warning("%s is streamed and also a --%s, whose loss will look better than it is.", file, flag)
