"""Examples as bytes, for the way from a stream's reader to the ranks. Nothing that a rank receives is unpickled."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

import msgpack
import numpy as np
import torch

from engines.errors import UsageError

_ARRAY, _TENSOR, _DATETIME, _DATE = range(4)


def serialise(example: Any) -> bytes:
    return msgpack.packb(example, default=_encode)


def deserialise(content: bytes) -> Any:
    """Tuples come back as lists."""
    return msgpack.unpackb(content, ext_hook=_decode, strict_map_key=False)


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # Arrow makes these of a JSON corpus's timestamps.
    if isinstance(value, date):
        return msgpack.ExtType(_DATETIME if isinstance(value, datetime) else _DATE, value.isoformat().encode())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return msgpack.ExtType(_ARRAY, serialise([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, torch.Tensor):
        content = value.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return msgpack.ExtType(_TENSOR, serialise([str(value.dtype).removeprefix("torch."), [*value.shape], content]))
    raise UsageError(
        f"an example holds a {type(value).__name__}, and a stream sends only numbers, texts, dates, arrays, tensors, "
        "lists and dicts to the ranks. Convert that column with map, or drop it with remove_columns."
    )


def _decode(kind: int, payload: bytes) -> Any:
    if kind in (_DATETIME, _DATE):
        return (datetime if kind == _DATETIME else date).fromisoformat(payload.decode())
    dtype, shape, content = deserialise(payload)
    if kind == _ARRAY:
        return np.frombuffer(bytearray(content), dtype).reshape(shape)
    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).view(shape)
