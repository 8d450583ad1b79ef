"""The checksum of a file, as checkpoints and the data cache store it."""

import hashlib
from pathlib import Path

import xxhash


def file_checksum(path: Path) -> str:
    """Return the XXH3-128 hash of a file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
