"""Writes tensors to safetensors shards of bounded size."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from safetensors.torch import save_file
from torch import Tensor

T = TypeVar("T")


def group_by_size(items: Iterable[tuple[T, int]], limit: int) -> list[list[T]]:
    """Group consecutive (item, bytes) pairs into lists of at most `limit` bytes. A larger item is alone in its list."""
    shards: list[list[T]] = []
    remaining = 0
    for item, size in items:
        if not shards or size > remaining:
            shards.append([])
            remaining = limit
        shards[-1].append(item)
        remaining -= size
    return shards


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
    # safetensors makes a file that only its owner can read, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
