"""Temporary changes to the attributes of one module or other object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(module: object, **attributes: Any) -> Iterator[None]:
    """Set plain attributes, such as `forward`, on this instance for the length of the block. Its hooks still run."""
    own = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(own)
