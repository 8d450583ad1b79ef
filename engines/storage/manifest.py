"""checkpoint.json: the manifest that makes a folder a checkpoint, and the verification of its files."""

import dataclasses
import functools
import importlib.metadata
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from engines.distributed.world import World
from engines.errors import UsageError
from engines.system import atomic
from engines.system.hashing import file_checksum

logger = logging.getLogger(__name__)

FILE_NAME = "checkpoint.json"
FORMAT_VERSION = 3

_LIBRARIES = ("ds-finetune", "torch", "deepspeed", "transformers", "accelerate", "safetensors", "peft", "bitsandbytes")

FileRecords = dict[str, dict[str, Any]]
"""The size and checksum of each file, by its path within a folder."""


class DamagedCheckpoint(UsageError):
    """A checkpoint's files are not the ones that were written."""


@dataclass(frozen=True)
class Manifest:
    progress: dict[str, Any]
    identity: dict[str, Any]
    """Everything that determines the result. A resume compares it with the new run's."""
    settings: dict[str, Any]
    layout: str
    precision: str
    base_model: dict[str, Any]
    is_temporary: bool
    """Whether it was saved by the timer or as the best so far. If so, it is removed once neither newest nor best."""
    upcoming_examples: str | None
    optimizer: dict[str, Any] | None
    files: FileRecords
    libraries: dict[str, str]
    half: dict[str, Any] | None = None
    """In a split run: this `side`, an id for the `run`, and an id, `pair`, that the other side's checkpoint shares."""
    micro_batch: dict[str, Any] | None = None
    """The `tokens` per micro-batch that were chosen from the GPU's memory, and the `conditions` of that choice."""

    @property
    def step(self) -> int:
        return self.progress["step"]

    def write(self, folder: Path) -> None:
        record = {"format_version": FORMAT_VERSION, **vars(self)}
        atomic.write_json(folder / FILE_NAME, record | {"checksum": checksum_of(record)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            record = json.loads((folder / FILE_NAME).read_bytes())
            version = int(record["format_version"])
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedCheckpoint(f"{folder} has no {FILE_NAME}") from None
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"{folder / FILE_NAME} cannot be read ({error})") from error
        checksum = record.pop("checksum", None)
        if version > FORMAT_VERSION and not _has_known_version(record, checksum):
            raise UsageError(
                f"{folder} has checkpoint format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade ds-finetune."
            )
        if checksum != checksum_of(record):
            raise DamagedCheckpoint(f"{folder / FILE_NAME} does not match its own checksum")
        # Version 1 lacks `half`, and `micro_batch` is optional.
        return cls(**{field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record})


def read_verified(folder: Path, world: World) -> Manifest:
    """Collective. Read the manifest and verify the files. Every rank raises `DamagedCheckpoint` on a mismatch."""
    unreadable = None
    with world.together():
        try:
            manifest = Manifest.read(folder)
        except DamagedCheckpoint as error:
            unreadable = str(error)
    errors = list(filter(None, world.gather(unreadable)))
    if not errors:
        errors = list(verify(folder, manifest.files, world).values())
    if errors:
        raise DamagedCheckpoint(errors[0])
    if world.is_main:
        _warn_of_unlisted_files(folder, manifest)
    return manifest


def verify(folder: Path, files: FileRecords, world: World) -> dict[str, str]:
    """Collective. Like `errors_in`, with the files divided among the ranks."""
    with world.together():
        errors = errors_in(folder, dict(sorted(files.items())[world.rank :: world.size]))
    return {name: error for errors_of_rank in world.gather(errors) for name, error in errors_of_rank.items()}


def errors_in(folder: Path, files: FileRecords) -> dict[str, str]:
    """Return an error message, by file name, for each file that does not match its record."""
    return {name: error for name, record in files.items() if (error := _mismatch(folder / name, record))}


def is_unlisted(path: Path) -> bool:
    """Return whether a file is in a checkpoint's folder but not in its manifest. Such a file must not be loaded."""
    files = _listed_files(path.parent)
    return files is not None and all(Path(name).parts[0] != path.name for name in files)


def check_weights(folder: Path) -> None:
    """Verify the weights of a model folder if it is a checkpoint. Its configs may be edited, so they are skipped."""
    try:
        manifest = Manifest.read(folder)
    except UsageError as error:
        if (folder / FILE_NAME).exists():
            logger.warning("The weights in %s are not verified: %s.", folder, str(error).rstrip("."))
        return
    _warn_of_unlisted_files(folder, manifest)
    if errors := errors_in(folder, weights_among(manifest.files)):
        raise DamagedCheckpoint(
            f"{folder} is damaged: {next(iter(errors.values()))}. Name another checkpoint; or, if you changed its "
            f"weights on purpose, remove its {FILE_NAME}."
        )


def weights_among(files: FileRecords) -> FileRecords:
    return {name: record for name, record in files.items() if ".safetensors" in name and "/" not in name}


def refuse_half(folder: Path) -> None:
    """Raise if a folder that should hold a model holds only one side of a split run."""
    with suppress(DamagedCheckpoint):
        if half := Manifest.read(folder).half:
            raise UsageError(
                f"{folder} holds only the {half['side']}'s half of a split run. Finish the run, and name the edge's "
                "--output_dir."
            )


def describe(path: Path) -> dict[str, Any]:
    """Return a file's record: its size and checksum."""
    return {"bytes": path.stat().st_size, "xxh3_128": file_checksum(path)}


@functools.cache
def library_versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def checksum_of(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())


def _has_known_version(record: dict[str, Any], checksum: Any) -> bool:
    """Return whether the checksum matches a known format version: a flipped bit can make the version look newer."""
    versions = range(1, FORMAT_VERSION + 1)
    return any(checksum == checksum_of(record | {"format_version": version}) for version in versions)


def _listed_files(folder: Path) -> FileRecords | None:
    try:
        return Manifest.read(folder).files
    except UsageError:
        return None


def _warn_of_unlisted_files(folder: Path, manifest: Manifest) -> None:
    own = {FILE_NAME, *manifest.files}
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    if unlisted := [name for name in names if name not in own]:
        logger.warning("%s holds files that are not the checkpoint's own: %.300s.", folder, ", ".join(unlisted))


def _mismatch(path: Path, record: dict[str, Any]) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    if path.stat().st_size != record["bytes"]:
        return f"{path} has {path.stat().st_size} bytes, not {record['bytes']}"
    return None if describe(path) == record else f"{path} does not match its checksum"
