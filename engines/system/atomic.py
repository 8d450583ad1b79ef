"""Atomic file writes: a crash or a power failure leaves either the old contents or the new, never a partial file."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from engines.errors import TrainingFailed

_SCRATCH_PREFIX = ".incomplete-"


def scratch_name(purpose: str) -> str:
    """Return a temporary name, which no reader mistakes for finished work and which `sweep` later removes."""
    return f"{_SCRATCH_PREFIX}{purpose}-{secrets.token_hex(4)}"


def sweep(folder: Path) -> None:
    """Remove the temporary files and folders that were left in `folder`."""
    for path in folder.glob(f"{_SCRATCH_PREFIX}*"):
        if path.is_dir():
            # A rank of a killed job may still be writing there; the next sweep gets what this one misses.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_bytes(path, f"{json.dumps(value, indent=indent, allow_nan=False)}\n".encode())


def write_bytes(path: Path, content: bytes) -> None:
    scratch = path.with_name(scratch_name(path.name))
    try:
        scratch.write_bytes(content)
        sync(scratch)
        publish(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Rename a finished temporary file or folder to its final name, durably."""
    scratch.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Remove a folder. It is renamed first, so that a crash cannot leave half of it under its own name."""
    shutil.rmtree(folder.rename(folder.with_name(scratch_name(folder.name))))


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a `TrainingFailed` that names `what`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingFailed(f"could not write {what}: {error}") from error
