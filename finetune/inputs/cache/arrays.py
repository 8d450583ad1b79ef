"""A flat array in a file, in pages that each end with their checksum, so that any part can be verified on its own."""

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np
import numpy.typing as npt
import xxhash

from engines.errors import DamagedData

DAMAGE_MARKER = "damaged"
"""The file that is left beside a damaged array, so that the next run builds its folder again."""

_PAGE_BYTES = 4096
_CHECKSUM_BYTES = 8
_CONTENT_BYTES = _PAGE_BYTES - _CHECKSUM_BYTES
_CHUNK_BYTES = 512 * _CONTENT_BYTES


class ArrayWriter:
    """Appends numbers to a new file. End with `finish`, and then `close`."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.dtype = dtype
        self.length = 0
        self._file = path.open("wb")
        self._pages = 0
        self._unwritten = b""

    def append(self, numbers: npt.ArrayLike) -> None:
        array = np.asarray(numbers, self.dtype)
        content = memoryview(self._unwritten + array.tobytes())
        end = len(content) - len(content) % _CONTENT_BYTES
        self._write(content[:end])
        self._unwritten = bytes(content[end:])
        self.length += len(array)

    def finish(self) -> None:
        """Write the last page, which may be short, and flush the file to disk."""
        self._write(memoryview(self._unwritten))
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self, content: memoryview) -> None:
        parts: list[bytes | memoryview] = []
        for start in range(0, len(content), _CONTENT_BYTES):
            page = content[start : start + _CONTENT_BYTES]
            parts += page, _checksum(page, self._pages)
            self._pages += 1
        self._file.write(b"".join(parts))


class ArrayFile:
    """Reads what an `ArrayWriter` wrote. Every read is verified, and raises DamagedData if that fails.

    The file is not memory-mapped: each page that was ever touched would count towards the process's resident memory.
    """

    def __init__(self, path: Path, dtype: str, length: int) -> None:
        self._path, self._dtype, self._length = path, np.dtype(dtype), length
        content_bytes = length * self._dtype.itemsize
        self.file_bytes = content_bytes + _pages_of(content_bytes) * _CHECKSUM_BYTES
        if path.stat().st_size != self.file_bytes:
            self._raise_damaged()
        if length:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            # Examples are read in random order, so reading ahead would only multiply the traffic.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, stop: int) -> np.ndarray:
        """The numbers from `start` up to `stop`, which must be within the array. The result is read-only."""
        if start == stop:
            return np.empty(0, self._dtype)
        first, skipped = divmod(start * self._dtype.itemsize, _CONTENT_BYTES)
        stored = self._stored(first, _pages_of(stop * self._dtype.itemsize))
        pages = []
        for number, position in enumerate(range(0, len(stored), _PAGE_BYTES), first):
            page = stored[position : position + _PAGE_BYTES]
            pages.append(page[:-_CHECKSUM_BYTES])
            if page[-_CHECKSUM_BYTES:] != _checksum(pages[-1], number):
                self._raise_damaged()
        return np.frombuffer(b"".join(pages), self._dtype, stop - start, skipped)

    def chunks(self, stop: int | None = None) -> Iterator[np.ndarray]:
        """All the numbers, or those before `stop`, about two megabytes at a time."""
        size, stop = _CHUNK_BYTES // self._dtype.itemsize, self._length if stop is None else stop
        return (self.read(start, min(start + size, stop)) for start in range(0, stop, size))

    def _stored(self, first_page: int, end_page: int) -> memoryview:
        start = first_page * _PAGE_BYTES
        size = min(end_page * _PAGE_BYTES, self.file_bytes) - start
        try:
            stored = os.pread(self._descriptor, size, start)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror})") from error
        if len(stored) != size:
            self._raise_damaged()
        return memoryview(stored)

    def _raise_damaged(self) -> NoReturn:
        # Where the cache cannot be written, the next run finds and reports the same damage.
        with suppress(OSError):
            self._path.with_name(DAMAGE_MARKER).touch()
        raise self._error("does not match its checksum")

    def _error(self, cause: str) -> DamagedData:
        return DamagedData(
            f"the data cache in {self._path.parent} is damaged: {self._path.name} {cause}. Nothing was trained on "
            "it. Run the command again, with --resume_from_checkpoint auto if it saved a checkpoint, and the cache "
            "is rebuilt. If this recurs, name another disk with --cache_dir."
        )


def _checksum(content: memoryview, page: int) -> bytes:
    """Seeded, so that a valid page in the wrong place fails too."""
    return xxhash.xxh3_64_digest(content, seed=page)


def _pages_of(content_bytes: int) -> int:
    return -(-content_bytes // _CONTENT_BYTES)
