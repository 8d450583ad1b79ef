"""checkpoint.json: the record that makes a folder a checkpoint, and the check of its files against it."""

import dataclasses
import functools
import importlib.metadata
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from engines import durable
from engines.errors import UsageError
from engines.world import World

FILE_NAME = "checkpoint.json"
FORMAT_VERSION = 2

_LIBRARIES = ("ds-finetune", "torch", "deepspeed", "transformers", "accelerate", "safetensors", "peft", "bitsandbytes")


class DamagedCheckpoint(UsageError):
    """A checkpoint's files are not the ones that were written."""


@dataclass(frozen=True)
class Manifest:
    progress: dict[str, Any]
    identity: dict[str, Any]
    """All that decides the result, which a resume compares."""
    settings: dict[str, Any]
    layout: str
    precision: str
    base_model: dict[str, Any]
    is_temporary: bool
    """Saved by the clock or as the best so far, and removed once it is neither the newest nor the best."""
    upcoming_examples: str | None
    optimizer: dict[str, Any] | None
    files: dict[str, dict[str, Any]]
    libraries: dict[str, str]
    half: dict[str, Any] | None = None
    """In a split run: this `side`, a token for the `run`, and one, `pair`, that the other half has too."""
    micro_batch: dict[str, Any] | None = None
    """The limit on `tokens` that was found from a GPU's memory, and the `conditions` that it holds for."""

    @property
    def step(self) -> int:
        return self.progress["step"]

    def write(self, folder: Path) -> None:
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        durable.write_json(folder / FILE_NAME, record | {"checksum": _checksum_of(record)})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            record = json.loads((folder / FILE_NAME).read_bytes())
            version = int(record["format_version"])
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{folder} has no {FILE_NAME}") from None
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"{folder / FILE_NAME} cannot be read ({error})") from error
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has checkpoint format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade ds-finetune."
            )
        if record.pop("checksum", None) != _checksum_of(record):
            raise DamagedCheckpoint(f"{folder / FILE_NAME} does not match its own checksum")
        # Version 1 lacks `half`, and `micro_batch` is optional.
        return cls(**{field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record})


def read_verified(folder: Path, world: World) -> Manifest:
    """Collective: the ranks share the files out, and all raise `DamagedCheckpoint` if one is not as recorded."""
    faults = []
    with world.together():
        try:
            manifest = Manifest.read(folder)
            mine = sorted(manifest.files.items())[world.rank :: world.size]
            faults = [fault for name, record in mine if (fault := _fault(folder / name, record))]
        except DamagedCheckpoint as error:
            faults = [str(error)]
    if found := [fault for faults_of_rank in world.gather(faults) for fault in faults_of_rank]:
        raise DamagedCheckpoint(found[0])
    return manifest


def refuse_half(folder: Path) -> None:
    """For whoever wants a model from a folder."""
    with suppress(DamagedCheckpoint):
        if half := Manifest.read(folder).half:
            raise UsageError(
                f"{folder} holds only the {half['side']}'s half of a split run. Finish the run, and name the edge's "
                "--output_dir."
            )


def describe(path: Path) -> dict[str, Any]:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return {"bytes": path.stat().st_size, "xxh3_128": hasher.hexdigest()}


@functools.cache
def library_versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _fault(path: Path, record: dict[str, Any]) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    if path.stat().st_size != record["bytes"]:
        return f"{path} has {path.stat().st_size} bytes, not {record['bytes']}"
    return None if describe(path) == record else f"{path} does not match its checksum"


def _checksum_of(record: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())
