"""The checksum of a file, as checkpoints and the data cache store it."""

from pathlib import Path

import xxhash

# Each read and each update takes the GIL once, so a thread that reads small blocks would keep interrupting the others.
_BLOCK_BYTES = 4 * 2**20


def file_checksum(path: Path) -> str:
    """Return the XXH3-128 hash of a file's contents, in hexadecimal."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()
