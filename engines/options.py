"""Dataclass fields that carry their own help and limits.

One declaration gives a setting's flag, its YAML key, its line in the manual and its check.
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
# Libraries hold whole numbers in 64 bits. Others end up in float32, which has 38 digits of exponent either way.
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

    `tuple[X, ...] | bool` is a switch that may name what it is on for.
    """
    limits = {"at_least": at_least, "at_most": at_most, "above": above, "below": below}
    return dataclasses.field(default=default, metadata={"help": help, "group": group, "aliases": aliases, **limits})


def options_of(cls: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass that were declared with `option`."""
    return [field for field in dataclasses.fields(cls) if "help" in field.metadata]


def kinds_of(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def check_options(instance: Any) -> None:
    """Refuse a value of the wrong type or outside its limits. Call it from `__post_init__`."""
    for field in options_of(instance):
        value = _normalised(getattr(instance, field.name), kinds_of(field.type))
        object.__setattr__(instance, field.name, value)
        if fault := _type_fault(value, field.type) or _range_fault(value, field):
            raise UsageError(f"--{field.name} must be {fault}, not {value!r:.200}.")


def _normalised(value: Any, kinds: tuple[Any, ...]) -> Any:
    """Accept what Python callers naturally pass: a path for text, a list or one item for a tuple."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_switch = isinstance(value, bool) and bool in kinds
    if value is not None and not is_switch and typing.get_origin(kinds[0]) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_normalised(item, typing.get_args(kinds[0])) for item in items)
    return value


def _type_fault(value: Any, annotation: Any) -> str | None:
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


def _range_fault(value: Any, field: dataclasses.Field[Any]) -> str | None:
    if isinstance(value, tuple):
        return next((f"{fault} each" for item in value if (fault := _range_fault(item, field))), None)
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
    if limits["at_most"] is None and value > (largest := _LARGEST_FLOAT if is_float else _LARGEST_INT):
        return f"at most {largest:,}"
    if 0 < value < _SMALLEST_FLOAT:
        return f"{'0 or ' if limits['at_least'] == 0 else ''}at least {_SMALLEST_FLOAT}"
    return None
