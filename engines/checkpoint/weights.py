"""Writes a model folder that the model's own library loads. The ranks write its shards in parallel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from engines.backends.base import Backend
from engines.backends.gathering import Gatherer
from engines.distributed.world import World
from engines.models.formats import FolderFormat
from engines.models.source import ModelHandle
from engines.models.tokenizer_files import TokenizerFiles
from engines.storage import shards
from engines.system import atomic
from engines.system.memory import trim_heap


@dataclass(frozen=True)
class ModelWriter:
    backend: Backend
    handle: ModelHandle
    format: FolderFormat
    tokenizer: TokenizerFiles | None
    shard_bytes: int

    def plan(self, *, is_final: bool) -> "WeightShards":
        """Collective. A checkpoint holds the fp32 master weights; the final model has the dtype that it came in."""
        shapes = self.backend.shapes
        sizes = ((group, sum(4 * shapes[name].numel() for name in group)) for group in self.format.groups())
        names_by_file = [
            [name for group in groups for name in group]
            for groups in shards.group_by_size(sizes, self.shard_bytes if self.format.may_shard else 2**62)
        ]
        parameters = [name for name in self.format.names if name in self.backend.parameters]
        dtypes = {name: self.handle.dtype_of(name) if is_final else torch.float32 for name in parameters}
        return WeightShards(self.format, names_by_file, dtypes, self.backend.gatherer(self.format.names))

    def write_other_files(self, folder: Path, dtype: torch.dtype) -> list[Path]:
        """Write all but the weights into an empty folder, and return the files."""
        self.format.write_files(folder, dtype)
        self.write_tokenizer(folder)
        return [path for path in folder.rglob("*") if path.is_file()]

    def write_tokenizer(self, folder: Path) -> None:
        if self.tokenizer is not None:
            self.tokenizer.write(folder)


@dataclass(frozen=True)
class WeightShards:
    """A model's weight files, before they are written. The ranks take them in turns, and gather one file at a time."""

    format: FolderFormat
    names_by_file: list[list[str]]
    dtypes: Mapping[str, torch.dtype]
    """The parameters' dtypes in the files. A buffer keeps its own."""
    gatherer: Gatherer

    def tensors(self) -> dict[str, torch.Tensor]:
        """The values of this rank that `write` reads, by name."""
        return {name: values for turn in self._turns() for name, values in self.gatherer.values_for(turn).items()}

    def reading(self, copies: Mapping[str, torch.Tensor], world: World) -> "WeightShards":
        """The same files, to be written from copies of `tensors`, with the collectives of `world`."""
        return replace(self, gatherer=self.gatherer.reading(copies, world))

    def write(self, folder: Path) -> list[Path]:
        """Collective. Returns the files that this rank wrote."""
        world, files = self.gatherer.world, _file_names(self.format.stem, len(self.names_by_file))
        written: dict[str, tuple[str, int]] = {}
        for number, turn in enumerate(self._turns()):
            tensors = self.gatherer.to_each(turn)
            with world.together(), atomic.writing(str(folder)):
                if tensors:
                    written |= self._write_shard(folder / files[number * world.size + world.rank], tensors)
            trim_heap()
        paths = sorted({folder / file for file, _ in written.values()})
        if len(files) > 1:
            entries_of_ranks = world.gather(written)
            with world.together(), atomic.writing(str(folder)):
                if world.is_main:
                    paths.append(folder / f"{self.format.stem}.safetensors.index.json")
                    _write_index(paths[-1], {key: entry for part in entries_of_ranks for key, entry in part.items()})
        return paths

    def _turns(self) -> list[list[list[str]]]:
        """For each turn, the names in each rank's file."""
        size = self.gatherer.world.size
        return [self.names_by_file[first : first + size] for first in range(0, len(self.names_by_file), size)]

    def _write_shard(self, path: Path, tensors: dict[str, torch.Tensor]) -> dict[str, tuple[str, int]]:
        """Empties `tensors`, so that one shard is gone before the next is gathered."""
        for name in tensors.keys() & self.dtypes.keys():
            tensors[name] = tensors[name].to(self.dtypes[name])
        stored = self.format.to_stored(tensors)
        tensors.clear()
        shards.write(path, stored)
        return {key: (path.name, tensor.nbytes) for key, tensor in stored.items()}


def write_in_turn(folder: Path, stem: str, groups: Iterable[dict[str, torch.Tensor]], shard_bytes: int | None) -> None:
    """Write tensors from one process as they come, holding one shard at a time. With no size, write one file."""
    written: list[dict[str, int]] = []
    shard: dict[str, torch.Tensor] = {}

    def flush() -> None:
        shards.write(folder / f"{len(written)}.part", shard)
        written.append({key: tensor.nbytes for key, tensor in shard.items()})
        shard.clear()
        trim_heap()

    for group in groups:
        if shard and shard_bytes and sum(t.nbytes for t in (*shard.values(), *group.values())) > shard_bytes:
            flush()
        # A layer that was tied to another may still share its memory, which a file cannot hold twice.
        held = {tensor.data_ptr() for tensor in shard.values()}
        shard |= {key: tensor.clone() if tensor.data_ptr() in held else tensor for key, tensor in group.items()}
    flush()
    files = _file_names(stem, len(written))
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        entries = {key: (file, size) for file, sizes in zip(files, written, strict=True) for key, size in sizes.items()}
        _write_index(folder / f"{stem}.safetensors.index.json", entries)


def _file_names(stem: str, count: int) -> list[str]:
    suffixes = [f"-{number + 1:05d}-of-{count:05d}" for number in range(count)] if count > 1 else [""]
    return [f"{stem}{suffix}.safetensors" for suffix in suffixes]


def _write_index(path: Path, entries: dict[str, tuple[str, int]]) -> None:
    weight_map = {key: file for key, (file, _) in sorted(entries.items())}
    total = sum(size for _, size in entries.values())
    atomic.write_json(path, {"metadata": {"total_size": total}, "weight_map": weight_map})
