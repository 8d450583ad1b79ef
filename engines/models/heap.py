"""The host's memory, when a model passes through it a tensor at a time."""

import ctypes


def give_back_free_memory() -> None:
    """glibc keeps the holes that freed tensors leave in its heap, and they would add up to a quarter of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
