"""Dataclass fields that carry their own help text and limits.

One declaration gives a setting its flag, its YAML key, its line in the manual and its validation.
"""

import dataclasses
import os
import sys
import types
import typing
from typing import Any, Literal, TypeVar

from engines.errors import UsageError

T = TypeVar("T")

_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
# Libraries store integers in 64 bits. Floats end up in float32, whose range is about 1e-38 to 1e38.
_LARGEST_INT = 2**63 - 1
_SMALLEST_FLOAT, _LARGEST_FLOAT = 1e-30, 1e30


def option(
    default: T,
    help: str,
    *,
    group: str,
    aliases: tuple[str, ...] = (),
    at_least: float | None = None,
    at_most: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> T:
    """Declare a setting: a bool, int, float, str, Literal or `tuple[X, ...]`, any of which may be `| None`.

    `tuple[X, ...] | bool` is a switch that can also take a list of the things it applies to.
    """
    limits = {"at_least": at_least, "at_most": at_most, "above": above, "below": below}
    return dataclasses.field(default=default, metadata={"help": help, "group": group, "aliases": aliases, **limits})


def options_of(cls: Any) -> list[dataclasses.Field[Any]]:
    """Return the fields of a dataclass that were declared with `option`."""
    return [field for field in dataclasses.fields(cls) if "help" in field.metadata]


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or the annotation alone if it is not a union."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def check_options(instance: Any) -> None:
    """Raise `UsageError` for a value of the wrong type or outside its limits. Call it from `__post_init__`."""
    for field in options_of(instance):
        value = _normalised(getattr(instance, field.name), kinds_of(field.type))
        object.__setattr__(instance, field.name, value)
        if error := error_in(value, field):
            raise UsageError(error)


def error_in(value: Any, field: dataclasses.Field[Any]) -> str | None:
    """Return the message for a value of the wrong type or outside the option's limits."""
    expected = _expected_type(value, field.type) or _expected_range(value, field)
    return expected and f"--{field.name} must be {expected}, not {value!r:.200}."


def _normalised(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Convert what Python callers naturally pass: a path to a string, and a list or a single item to a tuple."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_switch = isinstance(value, bool) and bool in kinds
    if value is not None and not is_switch and typing.get_origin(kinds[0]) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_normalised(item, typing.get_args(kinds[0])) for item in items)
    return value


def _expected_type(value: Any, annotation: Any) -> str | None:
    """Describe the expected type, or return None if the value has it."""
    kinds = kinds_of(annotation)
    if any(_is_a(value, kind) for kind in kinds):
        return None
    if float in kinds and type(value) in (int, float):
        return "a finite number"
    return " or ".join(_describe(kind) for kind in kinds if kind is not types.NoneType)


def _is_a(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(_is_a(item, arguments[0]) for item in value)
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return isinstance(value, origin or kind)


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    return _KIND_NAMES[origin or kind]


def _expected_range(value: Any, field: dataclasses.Field[Any]) -> str | None:
    """Describe the limit that the value breaks, or return None if it is in range."""
    if isinstance(value, tuple):
        for item in value:
            if expected := _expected_range(item, field):
                return f"{expected} each"
        return None
    if not isinstance(value, int | float):
        return None
    limits, is_float = field.metadata, float in kinds_of(field.type)
    if limits["at_least"] is not None and value < limits["at_least"]:
        return f"at least {limits['at_least']}"
    if limits["at_most"] is not None and value > limits["at_most"]:
        return f"at most {limits['at_most']:,}"
    if limits["above"] is not None and value <= limits["above"]:
        return f"above {limits['above']}"
    if limits["below"] is not None and value >= limits["below"]:
        return f"below {limits['below']}"
    largest = _LARGEST_FLOAT if is_float else _LARGEST_INT
    if limits["at_most"] is None and value > largest:
        return f"at most {largest:,}"
    if 0 < value < _SMALLEST_FLOAT:
        return f"{'0 or ' if limits['at_least'] == 0 else ''}at least {_SMALLEST_FLOAT}"
    return None
