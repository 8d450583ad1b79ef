"""Writes a model folder that the model's own library loads. The ranks write its shards in parallel."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.backends.base import Backend
from engines.models.formats import FolderFormat
from engines.models.source import ModelHandle
from engines.storage import shards
from engines.system import atomic
from engines.system.memory import trim_heap


@dataclass(frozen=True)
class ModelWriter:
    backend: Backend
    handle: ModelHandle
    format: FolderFormat
    tokenizer: Any
    shard_bytes: int

    def write(self, folder: Path, *, is_final: bool) -> list[Path]:
        """Collective. Returns the files that this rank wrote.

        A checkpoint holds the fp32 master weights; the final model has the dtype that the model came in.
        """
        world, folder_format = self.backend.world, self.format

        def dtype_of(name: str) -> torch.dtype:
            return self.handle.dtype_of(name) if is_final else torch.float32

        sizes = (
            (group, sum(4 * self.backend.shapes[name].numel() for name in group)) for group in folder_format.groups()
        )
        names_by_file = [
            [name for group in groups for name in group]
            for groups in shards.group_by_size(sizes, self.shard_bytes if folder_format.may_shard else 2**62)
        ]
        files = _file_names(folder_format.stem, len(names_by_file))

        self.backend.sync_buffers()
        gatherer = self.backend.gatherer(folder_format.names)
        written: dict[str, tuple[str, int]] = {}
        for round_number in range(math.ceil(len(names_by_file) / world.size)):
            first = round_number * world.size
            tensors = gatherer.to_each(names_by_file[first : first + world.size])
            with world.together(), atomic.writing(str(folder)):
                if tensors:
                    written |= self._write_shard(folder / files[first + world.rank], tensors, dtype_of)
            trim_heap()
        entries_by_key = {key: entry for entries in world.gather(written) for key, entry in entries.items()}
        mine = sorted({folder / file for file, _ in written.values()})
        with world.together(), atomic.writing(str(folder)):
            if world.is_main:
                if len(files) > 1:
                    _write_index(folder / f"{folder_format.stem}.safetensors.index.json", entries_by_key)
                self.write_other_files(folder, self.handle.dtype if is_final else torch.float32)
                mine += [path for path in folder.rglob("*") if path.is_file() and path.name not in files]
        return mine

    def write_other_files(self, folder: Path, dtype: torch.dtype) -> None:
        self.format.write_files(folder, dtype)
        if self.tokenizer is not None:
            try:
                self.tokenizer.save_pretrained(folder)
            except Exception as error:
                # The tokenizers library reports a failed write as a bare Exception.
                if "os error" in str(error):
                    raise OSError(str(error)) from error
                raise

    def _write_shard(
        self, path: Path, tensors: dict[str, torch.Tensor], dtype_of: Callable[[str], torch.dtype]
    ) -> dict[str, tuple[str, int]]:
        """Empties `tensors`, so that one shard is gone before the next is gathered."""
        for name in tensors.keys() & self.backend.parameters.keys():
            tensors[name] = tensors[name].to(dtype_of(name))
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
