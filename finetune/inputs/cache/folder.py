"""A folder of arrays and their description: built once under a lock, complete or absent, and locked while in use."""

import errno
import fcntl
import functools
import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import xxhash
from filelock import FileLock, Timeout

from engines.errors import DamagedData, UsageError
from finetune.inputs.cache.arrays import DAMAGE_MARKER, ArrayFile, ArrayWriter
from finetune.inputs.cache.keys import key_digest

logger = logging.getLogger(__name__)

DESCRIPTION_FILE = "table.json"
"""Each process that uses the folder holds a shared `flock` on this file. Its modification time is the last use."""

# Damage that is found on opening costs only a rebuild, and not a restart. Larger files would slow every start.
_MAX_BYTES_CHECKED_ON_OPENING = 4 << 20


class FolderWriter:
    """Creates the arrays of a new folder. Use it in a `with` block, and end with `finish`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays: dict[str, ArrayWriter] = {}
        self._open_files = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def array(self, name: str, dtype: str) -> ArrayWriter:
        self._arrays[name] = self._open_files.enter_context(closing(ArrayWriter(self._path / name, dtype)))
        return self._arrays[name]

    def finish(self, description: Mapping[str, Any]) -> None:
        """Write the description, and flush every file to disk."""
        for array in self._arrays.values():
            array.finish()
        arrays = {name: [array.dtype, array.length] for name, array in self._arrays.items()}
        with (self._path / DESCRIPTION_FILE).open("wb") as file:
            file.write(_with_checksum(json.dumps({"arrays": arrays, **description}).encode()))
            file.flush()
            os.fsync(file.fileno())


Build = Callable[[FolderWriter], Mapping[str, Any]]
"""Writes a folder's arrays, and returns its description as JSON values."""


class CachedFolder:
    """A finished folder. It pickles as its path, and `finetune cache clean` leaves it alone while this object lives."""

    def __init__(self, path: Path) -> None:
        """Raises OSError, ValueError or DamagedData if the folder is missing or damaged."""
        self.path = path
        self._hold()
        self.description = read_description(path)
        if (path / DAMAGE_MARKER).exists():
            raise ValueError(f"{path} is damaged")
        self.arrays = {name: ArrayFile(path / name, *form) for name, form in self.description["arrays"].items()}
        for array in self.arrays.values():
            if array.file_bytes <= _MAX_BYTES_CHECKED_ON_OPENING:
                array.read(0, len(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def derived(self, key: Any, build: Build, purpose: str) -> "CachedFolder":
        """A folder within this one, for what is computed from it and from `key`, which is JSON."""
        path = self.path / key_digest(key)
        if os.access(self.path, os.W_OK):
            return open_or_build(path, build, purpose)
        return _open_if_valid(path) or open_or_build(Path(_stand_in_for(self.path).name, path.name), build, purpose)

    def _hold(self) -> None:
        path = self.path / DESCRIPTION_FILE
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, _release, descriptor)
        # On a file system with no locks, cleaning cannot take one either, and so removes nothing.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise ValueError(f"{self.path} was replaced while it was being opened")
        _record_use(descriptor)


def open_or_build(path: Path, build: Build, purpose: str) -> CachedFolder:
    """One process builds a missing folder; the others wait for it to `purpose`, for however long it takes."""
    if folder := _open_if_valid(path):
        return folder
    with locked(path, purpose):
        return _open_if_valid(path) or _built(path, build)


def lock_of(path: Path) -> Path:
    """The file that is locked while `path` is being written or removed."""
    return path.with_name(f"{path.name}.lock")


@contextmanager
def locked(path: Path, purpose: str) -> Iterator[None]:
    """The system releases the lock when its holder dies, so a killed run blocks no other."""
    lock, parent = FileLock(lock_of(path)), path.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            logger.info("Waiting for another process to %s.", purpose)
            lock.acquire(poll_interval=0.25)
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        # A failed write names no file. An error that names one elsewhere is not about the cache.
        if error.filename and not Path(error.filename).is_relative_to(parent.parent):
            raise
        raise UsageError(
            f"cannot write the data cache in {parent}: {error.strerror}. Name another folder with --cache_dir."
        ) from error


def read_description(folder: Path) -> dict[str, Any]:
    """Raises OSError or ValueError if it is missing or damaged."""
    stored = (folder / DESCRIPTION_FILE).read_bytes()
    content = stored.partition(b'"table": ')[2][:-1]
    if stored != _with_checksum(content):
        raise ValueError(f"{folder} is damaged")
    return json.loads(content)


def _with_checksum(content: bytes) -> bytes:
    return b'{"checksum": "%s", "table": %s}' % (xxhash.xxh3_64_hexdigest(content).encode(), content)


def _open_if_valid(path: Path) -> CachedFolder | None:
    try:
        return CachedFolder(path)
    except (ValueError, DamagedData):
        return None
    except OSError as error:
        # This is no reason to delete a folder that took hours to build.
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise UsageError(f"cannot open {path}: {error.strerror}. Raise the limit with `ulimit -n`.") from error
        return None


def _built(path: Path, build: Build) -> CachedFolder:
    """Build beside `path` and rename, so that a folder is either complete or absent."""
    if path.exists():
        logger.warning("%s is damaged, so it is being built again.", path)
        shutil.rmtree(path)
    partial = path.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        with FolderWriter(partial) as writer:
            writer.finish(build(writer))
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return CachedFolder(path)


@functools.cache
def _stand_in_for(read_only: Path) -> "tempfile.TemporaryDirectory[str]":
    """A folder that lasts as long as this process."""
    logger.warning(
        "%s cannot be written, so every start reads all its rows again for the hold-out and the counts. To store "
        "them, run `finetune prepare` with the same flags where it can be written.",
        read_only,
    )
    return tempfile.TemporaryDirectory(prefix="ds-finetune-")


def _record_use(descriptor: int) -> None:
    with suppress(OSError):
        os.utime(descriptor)


def _release(descriptor: int) -> None:
    _record_use(descriptor)
    os.close(descriptor)
