"""The keys of cached tables, and the hashes of the tokenizer and the code that go into them."""

import functools
import json
from pathlib import Path
from typing import Any

import xxhash


def key_digest(key: Any) -> str:
    """The name under which something is cached. `key` is JSON."""
    return xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())


def tokenizer_digest(tokenizer: Any) -> str:
    """A hash of how a tokenizer behaves, whatever its name or folder. The chat template is not part of it."""
    if tokenizer.is_fast:
        serialised = tokenizer.backend_tokenizer.to_str()
        # What comes before is the latest call's truncation and padding.
        rules = serialised[serialised.index('"added_tokens"') :]
    else:
        flags = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        rules = [tokenizer.get_vocab(), flags]
    behaviour = [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return xxhash.xxh3_128_hexdigest(json.dumps(behaviour, sort_keys=True, default=str).encode())


@functools.cache
def code_digest() -> str:
    """A hash of the code that turns files into examples, so that no table outlives a fix to it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(source.read_bytes() for source in sources))
