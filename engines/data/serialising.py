"""Examples as bytes, for the way from a stream's reader to the ranks. Nothing that a rank receives is unpickled."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch

from engines.errors import UsageError

_ARRAY, _TENSOR = 0, 1


def serialise(example: Any) -> bytes:
    return msgpack.packb(example, default=_encode)


def deserialise(content: bytes) -> Any:
    """Tuples come back as lists."""
    return msgpack.unpackb(content, ext_hook=_decode, strict_map_key=False)


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return msgpack.ExtType(_ARRAY, serialise([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, torch.Tensor):
        content = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return msgpack.ExtType(_TENSOR, serialise([str(value.dtype).removeprefix("torch."), [*value.shape], content]))
    raise UsageError(
        f"an example holds a {type(value).__name__}, and a stream sends only numbers, texts, arrays, tensors, lists "
        "and dicts to the ranks. Convert that column with map, or drop it with remove_columns."
    )


def _decode(kind: int, payload: bytes) -> Any:
    dtype, shape, content = deserialise(payload)
    if kind == _ARRAY:
        return np.frombuffer(bytearray(content), dtype).reshape(shape)
    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).view(shape)
