"""Builds a model whose parameters are on the meta device, and whose buffers have their values."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode

_LAZY_FROM_BYTES = 2**24


@contextmanager
def empty_weights() -> Iterator[None]:
    with init_empty_weights(include_buffers=False), _LazyZeros():
        yield


def allocate_stored_buffers(model: nn.Module) -> None:
    """Allocate the persistent buffers that were made in the likeness of a meta parameter, as I-BERT's are."""
    empty = {name: buffer for name, buffer in model.named_buffers() if buffer.is_meta}
    for name in empty.keys() & model.state_dict().keys():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(empty[name], device="cpu"))


class _LazyZeros(TorchFunctionMode):
    """Backs a large `torch.zeros` with fresh pages, which read as zero and take no memory until they are written.

    A parameter is moved to the meta device only after it is made, and Llama 4's experts are gigabytes of zeros.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and kwargs.keys() <= {"dtype"}:
            like = torch.empty(*args, **kwargs)
            if like.is_cpu and like.nbytes >= _LAZY_FROM_BYTES:
                pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
                return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
        return func(*args, **kwargs)
