"""The weight files of a model folder, read one tensor at a time."""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from engines.errors import UsageError
from engines.storage.manifest import is_unlisted

_SAMPLES = 64
_SAMPLE_BYTES = 4096


class WeightFiles:
    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._file_of = {key: path for path in paths for key in _keys(path)}
        self._unpickled: dict[Path, dict[str, Tensor]] = {}

    @classmethod
    def find(cls, fetch: Callable[[str], Path | None], *entries: str) -> "WeightFiles | None":
        """Find the first of `entries` that `fetch` has, as a single file or as an index of shards."""
        for entry in entries:
            if (single := fetch(entry)) and not is_unlisted(single):
                return cls([single])
            if (index := fetch(f"{entry}.index.json")) and not is_unlisted(index):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                paths = {name: fetch(name) for name in names}
                if missing := [name for name, path in paths.items() if path is None]:
                    raise UsageError(f"{index} lists {missing[0]}, which is missing.")
                return cls([path for path in paths.values() if path])
        return None

    @classmethod
    def in_folder(cls, folder: Path, *entries: str) -> "WeightFiles | None":
        return cls.find(lambda name: folder / name if (folder / name).is_file() else None, *entries)

    @property
    def paths(self) -> list[Path]:
        return list(self._paths)

    def commit(self) -> str | None:
        """Return the files' commit hash if they are in the hub's cache, which names their folder after it."""
        folder = self._paths[0].parent
        return folder.name if folder.parent.name == "snapshots" else None

    def keys(self) -> list[str]:
        return list(self._file_of)

    def read(self, key: str) -> Tensor:
        """Return a memory-mapped tensor: only the parts that are used take memory, until it is freed."""
        path = self._file_of[key]
        if path.suffix == ".safetensors":
            return read_tensor(path, key)
        if path not in self._unpickled:
            self._unpickled = {path: _load_pickle(path)}
        return self._unpickled[path][key]

    def read_meta(self, key: str) -> Tensor:
        """Return the tensor's shape and dtype, on the meta device."""
        return self.read(key).to("meta")

    def read_all(self) -> Mapping[str, Tensor]:
        """Return all the tensors as `read` does, with each file opened and mapped once."""
        tensors: dict[str, Tensor] = {}
        for path in self._paths:
            tensors |= load_file(path) if path.suffix == ".safetensors" else _load_pickle(path)
        return tensors

    def fingerprint(self) -> str:
        """Hash samples from throughout the files. It is fast, and tells models apart regardless of their path."""
        hasher = xxhash.xxh3_128()
        for path in self._paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    hasher.update(file.read(_SAMPLE_BYTES))
        return hasher.hexdigest()


def read_tensor(path: Path, key: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)


def _keys(path: Path) -> list[str]:
    try:
        if path.suffix != ".safetensors":
            return list(_load_pickle(path))
        with safe_open(path, framework="pt") as file:
            return list(file.keys())
    except (SafetensorError, RuntimeError) as error:
        raise UsageError(f"{path} is not a valid weights file: {str(error).splitlines()[0]}") from error


def _load_pickle(path: Path) -> dict[str, Tensor]:
    """Older models come as pytorch_model.bin. `weights_only` runs no code; the oldest format cannot be mapped."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
