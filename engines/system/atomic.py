"""Writing files so that a crash, or a cut in power, leaves the old or the new and never a part."""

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
    """A name that no reader takes for finished work, and that the next run sweeps away."""
    return f"{_SCRATCH_PREFIX}{purpose}-{secrets.token_hex(4)}"


def sweep(folder: Path) -> None:
    for path in folder.glob(f"{_SCRATCH_PREFIX}*"):
        if path.is_dir():
            # A rank of a killed job may still be writing there; the next sweep gets what this one misses.
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, to the disk."""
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
    scratch.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a crash cannot leave half of it under its own name."""
    shutil.rmtree(folder.rename(folder.with_name(scratch_name(folder.name))))


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingFailed(f"could not write {what}: {error}") from error
