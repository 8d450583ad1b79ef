"""The activation buffer of delta compression: each training example's last activations, in a memory-mapped file."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from engines.errors import UsageError
from engines.links.quantiser import Encoding, Quantiser, Uncompressed


class ActivationBuffer:
    """`lengths` has the tokens of each example. The file is anonymous, so it disappears when the process ends."""

    def __init__(self, lengths: Mapping[int, int], channels: int, bits: int, folder: str | None) -> None:
        self._lengths, self._channels = lengths, channels
        self._encoding: Encoding = Uncompressed(torch.bfloat16) if bits == 16 else Quantiser(bits, "nearest")
        ends = list(accumulate((self._encoding.size(length, channels) for length in lengths.values()), initial=0))
        self._slots = {example: slice(*ends[index : index + 2]) for index, example in enumerate(lengths)}
        self._known: set[int] = set()
        self.size, self.folder = ends[-1], folder or tempfile.gettempdir()
        self._map = _reserved(max(self.size, 1), self.folder)

    def __contains__(self, example: int) -> bool:
        return example in self._known

    def check(self, example: int, tokens: int) -> None:
        if tokens != self._lengths[example]:
            raise UsageError(
                f"example {example} had {self._lengths[example]} tokens and now has {tokens}. "
                "--activation_compression delta needs examples that are the same in every epoch: use direct."
            )

    def read(self, example: int) -> Tensor:
        stored = torch.frombuffer(bytearray(self._map[self._slots[example]]), dtype=torch.uint8)
        return self._encoding.decode(stored, self._lengths[example], self._channels)

    def write(self, example: int, values: Tensor) -> None:
        self._map[self._slots[example]] = self._encoding.encode(values).numpy().tobytes()
        self._known.add(example)

    def close(self) -> None:
        self._map.close()


def _reserved(size: int, folder: str) -> mmap.mmap:
    """Map a file with all its blocks allocated, since a write to a mapped file on a full disk kills the process."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if (free := shutil.disk_usage(folder).free) < size:
                raise UsageError(
                    f"the activation buffer of --activation_compression delta needs {size / 1e9:,.3f} GB, but "
                    f"{folder} has {free / 1e9:,.3f} GB free. Set --compression_memory_dir, or lower "
                    "--compression_memory_bits."
                )
            os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise UsageError(
            f"the activation buffer of --activation_compression delta cannot be kept in {folder}: {error.strerror}. "
            "Set --compression_memory_dir."
        ) from error
