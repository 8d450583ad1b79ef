"""The learning rate schedules by name, and the arguments that each takes through `lr_scheduler_kwargs`."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from engines.errors import UsageError

SchedulerType = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "warmup_stable_decay",
    "polynomial",
    "inverse_sqrt",
]


class _Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _number(description: str, accepts: Callable[[float], bool]) -> _Kind:
    return _Kind(description, lambda value: type(value) in (int, float) and 0 <= value < 1e30 and accepts(value))


_RATE = _number("a learning rate", lambda _: True)
_RATIO = _number("a number from 0 to 1", lambda value: value <= 1)
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_STEPS = _number("a whole number of steps", lambda value: value == int(value))
_SHAPE = _Kind("linear, cosine or 1-sqrt", lambda value: value in ("linear", "cosine", "1-sqrt"))

_ARGUMENTS: dict[str, dict[str, _Kind]] = {
    "cosine": {"num_cycles": _POSITIVE},
    "cosine_with_min_lr": {"min_lr": _RATE, "min_lr_rate": _RATIO, "num_cycles": _POSITIVE},
    "cosine_with_restarts": {"num_cycles": _POSITIVE},
    "warmup_stable_decay": {
        "num_decay_steps": _STEPS,
        "num_stable_steps": _STEPS,
        "warmup_type": _SHAPE,
        "decay_type": _SHAPE,
        "min_lr_ratio": _RATIO,
        "num_cycles": _POSITIVE,
    },
    "polynomial": {"lr_end": _RATE, "power": _POSITIVE},
    "inverse_sqrt": {"timescale": _POSITIVE},
}
_FLOORS = ("min_lr", "min_lr_rate", "min_lr_ratio", "lr_end")
_FLAG = "--lr_scheduler_kwargs"


def checked(schedule: str, given: str | Mapping[str, Any] | None, min_lr: float) -> dict[str, Any] | None:
    """Return the arguments as a dict, or None if there are none. One error names all that are wrong."""
    kwargs = {name: value for name, value in _parsed(given).items() if value is not None}
    errors = [error for name, value in kwargs.items() if (error := _error_in(schedule, name, value))]
    if errors:
        raise UsageError("\n".join(errors))
    floors = [*(f"{name} in {_FLAG}" for name in _FLOORS if name in kwargs), *(["--min_lr"] if min_lr else [])]
    if len(floors) > 1:
        raise UsageError(f"{floors[0]} and {floors[1]} both set the lowest learning rate. Leave one out.")
    if schedule == "cosine_with_min_lr" and not floors:
        raise UsageError(f"""{schedule} needs its minimum. Pass --min_lr, or {_FLAG} '{{"min_lr_rate": 0.1}}'.""")
    if schedule == "warmup_stable_decay" and "num_decay_steps" not in kwargs:
        raise UsageError(f"""{schedule} needs the length of its decay. Pass {_FLAG} '{{"num_decay_steps": 100}}'.""")
    return kwargs or None


def _parsed(given: str | Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(given, str):
        return given or {}
    try:
        kwargs = json.loads(given or "{}")
    except (RecursionError, ValueError):
        kwargs = given
    if not isinstance(kwargs, dict | None):
        raise UsageError(f"""{_FLAG} must be a JSON object, such as '{{"min_lr_rate": 0.1}}', not {given!r:.200}.""")
    return kwargs or {}


def _error_in(schedule: str, name: str, value: Any) -> str | None:
    own = _ARGUMENTS.get(schedule, {})
    if name in own:
        kind = own[name]
        return None if kind.accepts(value) else f"{name} in {_FLAG} must be {kind.description}, not {value!r:.200}."
    owners = [other for other, arguments in _ARGUMENTS.items() if name in arguments]
    elsewhere = f" That is an argument of --lr_scheduler_type {' or '.join(owners)}." if owners else ""
    return f"{_FLAG} has {name!r:.200}, but {schedule} takes {', '.join(own) or 'no arguments'}.{elsewhere}"
