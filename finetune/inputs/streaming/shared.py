"""Memory that a stream's reader processes share with each other, and with the process that forked them."""

import mmap

import numpy as np
import xxhash


def shared_integers(*shape: int) -> np.ndarray:
    """Zeros. There is no lock, which a reader that is killed could leave held."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.uint64).reshape(shape)


def nonzero_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) or 1


class SharedSet:
    """A set of texts, of a fixed capacity."""

    def __init__(self, capacity: int) -> None:
        self._hashes = shared_integers(capacity)

    def add(self, text: str) -> bool:
        """Return whether the text was new, and there was room for it."""
        digest, size = nonzero_hash(text), np.count_nonzero(self._hashes)
        if size == len(self._hashes) or digest in self._hashes[:size].tolist():
            return False
        self._hashes[size] = digest
        return True
