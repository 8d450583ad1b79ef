"""Small sharded corpora, and short ways to stream them."""

import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet

from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.clm.streams import load_clm_streams

_COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def documents(count, tag="doc"):
    return [{"text": f"{tag} {number}:" + " the cat sat" * (number * 5 % 7)} for number in range(count)]


def write_shard(path, rows, **parquet):
    """In the format that its name says. A row that is a string is written as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **parquet)
    else:
        content = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows).encode()
        path.write_bytes(_COMPRESSORS.get(path.suffix, bytes)(content))
    return path


def shards_of(tokenizer, cache, *train_file, **flags):
    options = ClmDataOptions(streaming=True, train_file=tuple(map(str, train_file)), **{"max_length": 24, **flags})
    examples = load_clm_streams(options, tokenizer, model_limit=None, cache_dir=str(cache), seed=0)
    (stream,) = examples.streams.sources.values()
    return stream.shards


def as_lists(example):
    return example and {name: values.tolist() for name, values in example.items()}


def read(shard, start=None, verify=True):
    """Each example with its position, as a checkpoint would give that back."""
    return [(as_lists(example), json.loads(json.dumps(position))) for example, position in shard.read(start, verify)]


def examples_of(*shards):
    return [example for shard in shards for example, _ in read(shard)]
