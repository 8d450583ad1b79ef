"""A causal language model's training data as streams, with a sample of each for what the job must know in advance."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from engines.data.mixture import Mixture
from engines.data.stream import Stream
from engines.errors import UsageError
from finetune.inputs.cache.table import Table
from finetune.inputs.chat.template import Template
from finetune.inputs.clm.encoding import RecordEncoder
from finetune.inputs.clm.examples import (
    TOKENISING_FLAGS,
    ClmDataset,
    clm_max_length,
    keep_template_if_used,
    split_loader,
    template_for,
)
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.shapes import candidate_shapes
from finetune.inputs.clm.shards import ClmShard, Tokenising, shard_split
from finetune.inputs.mixing import mixed
from finetune.inputs.readers.paths import resolve
from finetune.inputs.readers.split import reading_identity
from finetune.inputs.sources import Source, refuse_shared_files, training_sources
from finetune.inputs.streaming.listing import Listing, list_files
from finetune.inputs.streaming.log import StreamLog
from finetune.inputs.streaming.rows import EmptyShard
from finetune.inputs.tokenising.splits import Examples, SplitLoader, stop_token_ids

logger = logging.getLogger(__name__)

# The order of the examples depends on these three, so changing them would restart the streams of existing checkpoints.
_WINDOW_TOKENS = 1 << 24
_MAX_WINDOW = 16_384
_MIN_WINDOW = 16
_SAMPLE_TOKENS = 1 << 21
_MAX_SAMPLE = 1024


@dataclass(frozen=True)
class StreamedExamples(Examples[ClmDataset]):
    """`train` holds only the sample of each source."""

    streams: Mixture
    logs: Sequence[StreamLog]


def load_clm_streams(
    options: ClmDataOptions, tokenizer: Any, *, model_limit: int | None, cache_dir: str | None, seed: int
) -> StreamedExamples:
    """As `load_clm_examples`, but the training files are only listed and sampled."""
    sources = training_sources(options)
    if len(sources) > 1 and sources[0].weight is None:
        raise UsageError("streams have no sizes to mix them by. Pass --train_weights, or give each dataset a weight.")
    max_length, template = clm_max_length(options.max_length, model_limit), template_for(options, tokenizer)
    loader = split_loader(options, tokenizer, template, max_length, cache_dir)
    listings = [list_files(source.options, cache_dir) for source in sources]
    if len(sources) > 1:
        refuse_shared_files(zip(sources, (listing.local_paths() for listing in listings), strict=True))

    samples, streams, logs = [], {}, []
    for source, listing in zip(sources, listings, strict=True):
        log = StreamLog(source.name)
        sample = _sample(source, listing, loader, max_length, log)
        shared = Tokenising(
            options=source.options,
            lines_are_rows=listing.lines_are_rows,
            shapes=candidate_shapes(source.options, template, len(tokenizer)),
            encoder=RecordEncoder(tokenizer, template, max_length),
            max_length=max_length,
            stop_ids=frozenset(sample.notes["stop_ids"]),
            log=log,
        )
        identity = _identity(shared, tokenizer, template if sample.notes["uses_template"] else None)
        window = min(max(_WINDOW_TOKENS // max_length, _MIN_WINDOW), _MAX_WINDOW)
        shards = [ClmShard(file, shared) for file in listing.files]
        streams[source.name] = Stream(shards, identity, window, sample.notes["holds_blocks"])
        samples.append(ClmDataset(sample))
        logs.append(log)

    train = mixed(sources, samples)
    validation, test = loader.for_scoring(seed)
    _warn_of_evaluated_shards(options, listings)
    keep_template_if_used(template, tokenizer, options, train, validation, test)
    mixture = Mixture(streams, [source.weight or 1 for source in sources])
    return StreamedExamples(train, validation, test, stop_token_ids(train), max_length, mixture, logs)


def _sample(
    source: Source[ClmDataOptions],
    listing: Listing,
    loader: SplitLoader[ClmDataOptions, ClmDataset],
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


def _identity(shared: Tokenising, tokenizer: Any, template: Template | None) -> str:
    """Unlike a key in the cache, it must survive an upgrade of this package or of the tokenizer's library."""
    options = shared.options
    inputs = {
        **{flag: getattr(options, flag) for flag in TOKENISING_FLAGS},
        **reading_identity(options),
        "lines_are_rows": shared.lines_are_rows,
        "max_length": shared.max_length,
        "vocabulary": [tokenizer.get_vocab(), tokenizer.eos_token_id],
        "template": template and [template.source, template.kwargs],
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def _warn_of_evaluated_shards(options: ClmDataOptions, listings: Sequence[Listing]) -> None:
    """A glob easily takes in the shard that was set aside."""
    for flag in ("validation_file", "test_file"):
        paths = resolve(getattr(options, flag), flag=f"--{flag}", any_suffix=bool(options.file_format))
        names, real = {path.name for path in paths}, {path.resolve() for path in paths}
        for file in (file for listing in listings for file in listing.files if file.name in names):
            if Path(str(file)).resolve() in real:
                logger.warning("%s is streamed and also a --%s, whose loss will look better than it is.", file, flag)
