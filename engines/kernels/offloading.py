"""Keeps the inputs of checkpointed blocks in host memory, from their forward pass until their backward pass.

On a GPU the copies run on a stream of their own. An input leaves while its block computes, and comes back during the
backward pass of the block after it, so the device holds two at most. The host never waits. On a CPU the same code
copies within host memory.

Every device tensor is allocated and freed on the compute stream, which first waits for any copy that uses it. With
`record_stream` instead, the allocator could not reuse that memory for as long as the host runs ahead of the device.
"""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import UsageError
from engines.models import transformers_adapter
from engines.settings import Settings

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2**24
"""Host memory is taken in chunks of a power of two, since torch would round a larger pinned tensor up to one."""


class ActivationOffload:
    """Offloads without replacing any module. With no model, it does nothing."""

    def __init__(self, model: nn.Module | None = None, device: torch.device | None = None) -> None:
        self._model = model
        self._host = None if device is None else _Host(device)
        self._latest: Callable[[], _Offloaded | None] = lambda: None

    @classmethod
    def of(cls, model: nn.Module, settings: Settings, device: torch.device) -> "ActivationOffload":
        if not settings.offload_activations:
            return cls()
        if transformers_adapter.inner_model(model) is None:
            raise UsageError(
                f"--offload_activations is set, but {type(model).__name__} is not one of transformers' models, whose "
                "blocks it knows. Pass --gradient_checkpointing in its place."
            )
        if device.type == "cpu" and transformers_adapter.checkpointing_modules(model):
            logger.warning("--offload_activations saves no memory on a CPU, where activations are on the host already.")
        return cls(model, device)

    @property
    def host_bytes(self) -> int:
        """The host memory that has been taken: the most that was needed at once."""
        return 0 if self._host is None else self._host.allocated_bytes

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in transformers_adapter.checkpointing_modules(self._model) if self._model else ():
                stack.enter_context(transformers_adapter.wrapping_checkpoints(module, self._checkpoint))
            yield

    def _checkpoint(self, checkpoint: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        """These hooks see only the block's inputs, since checkpointing has hooks of its own inside the block."""
        shape = getattr(args[0], "shape", None) if args else None
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(self._pack, shape), _unpack):
            return checkpoint(block, *args, **kwargs)

    def _pack(self, hidden_shape: torch.Size | None, tensor: Tensor) -> "Tensor | _Offloaded":
        # All blocks share their other inputs, such as masks, so a copy of those would free nothing.
        if tensor.shape != hidden_shape or not tensor.numel():
            return tensor.detach()
        assert self._host is not None
        if (previous := self._latest()) is not None:
            previous.leave_device()
        offloaded = _Offloaded(tensor.detach(), self._host, self._latest)
        self._latest = weakref.ref(offloaded)
        return offloaded


def _unpack(packed: "Tensor | _Offloaded") -> Tensor:
    return packed if isinstance(packed, Tensor) else packed.take()


class _Host:
    """The chunks of host memory, and the stream that copies to and from them.

    One stream orders all the copies, so a chunk can be reused as soon as its last copy has been launched.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._free: list[Tensor] = []
        self.allocated_bytes = 0

    def take_chunks(self, size: int) -> list[Tensor]:
        count = math.ceil(size / CHUNK_BYTES)
        while len(self._free) < count:
            self._free.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))
            self.allocated_bytes += CHUNK_BYTES
        return [self._free.pop() for _ in range(count)]

    def give_back(self, chunks: Sequence[Tensor]) -> None:
        self._free += chunks

    def start_copy(self, values: Tensor, chunks: Sequence[Tensor], *, to_host: bool) -> Any:
        """Copy a contiguous tensor, after all that the compute stream has been given. Returns the event of its end."""
        pieces = values.view(-1).view(torch.uint8).split(CHUNK_BYTES)
        self._stream.wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(self._stream):
            for piece, chunk in zip(pieces, chunks, strict=True):
                source, target = (piece, chunk[: len(piece)]) if to_host else (chunk[: len(piece)], piece)
                target.copy_(source, non_blocking=True)
        done = self._runtime.Event()
        done.record(self._stream)
        return done

    def order_after(self, event: Any) -> None:
        """Make the compute stream wait for a copy."""
        event.wait(self._runtime.current_stream(self._device))

    @functools.cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._device) if self._device.type == "cuda" else torch.cpu.Stream()


class _Offloaded:
    """A block's input. `previous` gives the one that was saved before it, if that is still alive."""

    _on_device: Tensor | None = None
    _chunks: Sequence[Tensor] = ()

    def __init__(self, tensor: Tensor, host: _Host, previous: Callable[[], "_Offloaded | None"]) -> None:
        self._host, self._previous, self._was_taken = host, previous, False
        # The strides are kept too, or the recomputation might choose other kernels.
        self._order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        if not tensor.permute(self._order).is_contiguous():
            tensor = self._allocate().copy_(tensor)
        self._chunks = host.take_chunks(tensor.nbytes)
        self._start_copy(tensor, to_host=True)

    def __del__(self) -> None:
        self.leave_device()
        self._host.give_back(self._chunks)

    def leave_device(self) -> None:
        if self._on_device is not None:
            self._host.order_after(self._copied)
            self._on_device = None

    def take(self) -> Tensor:
        """Return the input for the block's recomputation, and start to fetch the one that is needed next."""
        tensor, self._was_taken = self._fetch(), True
        self.leave_device()
        # In a pipeline, the one before may belong to a micro-batch that is done.
        if (previous := self._previous()) is not None and not previous._was_taken:
            previous._fetch()
        return tensor

    def _fetch(self) -> Tensor:
        return self._start_copy(self._allocate(), to_host=False) if self._on_device is None else self._on_device

    def _start_copy(self, tensor: Tensor, *, to_host: bool) -> Tensor:
        self._copied = self._host.start_copy(tensor.permute(self._order), self._chunks, to_host=to_host)
        self._on_device = tensor
        return tensor

    def _allocate(self) -> Tensor:
        return torch.empty_permuted(self._shape, self._order, dtype=self._dtype, device=self._device)
