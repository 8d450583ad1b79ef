"""Merges settings that come from several sources, and checks that the sources do not conflict."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from engines.settings import Settings, origin_of


@dataclass(frozen=True)
class Override:
    """A value for the setting `name` from another source, such as a DeepSpeed config. `origin` names the source."""

    name: str
    value: Any
    origin: str
    equivalents: tuple[Any, ...] | None = None
    """If the setting cannot hold `value`, as with a DeepSpeed scheduler's name: its values that mean the same."""
    advice: str = "change one side"
    """What the error tells the user to do if this conflicts with the settings."""


def merge(settings: Settings, overrides: Iterable[Override]) -> Settings:
    """Apply the overrides to the settings that the user did not give. One error lists every conflict."""
    values: dict[str, Any] = {}
    origins = dict(settings.origins or {})
    conflicts, fixes = [], []
    for override in overrides:
        other = origins[override.name] if override.name in values else origin_of(settings, override.name)
        current = values.get(override.name, getattr(settings, override.name))
        accepted = (override.value,) if override.equivalents is None else override.equivalents
        if other is not None and current not in accepted:
            conflicts.append(f"{override.origin} is {_formatted(override.value)}, but {other} is {_formatted(current)}")
            fixes.append(override.advice)
        elif other is None and override.equivalents is None:
            values[override.name], origins[override.name] = override.value, override.origin
    if conflicts:
        advice = "; ".join(dict.fromkeys(fixes))
        raise UsageError(f"settings disagree: {'; '.join(conflicts)}. {advice[0].upper()}{advice[1:]}.")
    try:
        return dataclasses.replace(settings, **values, origins=origins)
    except UsageError as error:
        source = next((origins[name] for name in values if str(error).startswith(f"--{name} ")), "the launch config")
        raise UsageError(f"{source}: {error}") from error


def _formatted(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
