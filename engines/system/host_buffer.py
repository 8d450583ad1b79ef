"""Host memory that takes copies of a device's tensors again and again."""

import mmap
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

_ALIGNMENT = 16


class HostBuffer:
    """Its pages are resident from the start, and pinned if the device is a GPU, so a copy waits for nothing else."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._unpin: weakref.finalize | None = None

    def reserve(self, size: int) -> None:
        """Grow to at least `size` bytes. Earlier copies must no longer be in use."""
        if size <= len(self._bytes):
            return
        self.release()
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A forked data worker would keep the old pages alive, and the next copy would fault in as many new ones.
        memory.madvise(mmap.MADV_DONTFORK)
        # A kernel may have no huge pages.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8).zero_()
        if self._device.type == "cuda":
            # `pin_memory=True` would round the size up to a power of two, and never give the memory back.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), size, 0))
            self._unpin = weakref.finalize(self, _unpin, self._bytes)

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return copies of the tensors, which the next call overwrites."""
        self.reserve(size_for(tensors))
        # The state of a paged optimizer looks like host memory, though kernels may still be writing to it.
        self._wait_for_device()
        copies, start = [], 0
        for tensor in tensors:
            place = self._bytes[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies.append(place.copy_(tensor.detach(), non_blocking=True))
            start += size_for([tensor])
        self._wait_for_device()
        return copies

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def size_for(tensors: Iterable[Tensor]) -> int:
    """The bytes that a buffer needs for copies of these tensors."""
    return sum(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
