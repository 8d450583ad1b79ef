"""Settings that reach a run from more than one place, and the check that those places agree."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from engines.errors import UsageError
from engines.settings import Settings, origin_of


@dataclass(frozen=True)
class Override:
    """`origin` says that the setting `name` is `value`."""

    name: str
    value: Any
    origin: str
    agrees_with: tuple[Any, ...] | None = None
    """For a value that no setting can hold, such as a JSON's own scheduler: the setting's values that mean the same."""
    way_out: str = "change one side"
    """What to do if it disagrees with the settings."""


def merge(settings: Settings, claims: Iterable[Override]) -> Settings:
    """Apply the claims to the settings that the user left alone. One error lists every disagreement."""
    values: dict[str, Any] = {}
    origins = dict(settings.origins or {})
    conflicts, ways_out = [], []
    for claim in claims:
        other = origins[claim.name] if claim.name in values else origin_of(settings, claim.name)
        standing = values.get(claim.name, getattr(settings, claim.name))
        agreeable = (claim.value,) if claim.agrees_with is None else claim.agrees_with
        if other is not None and standing not in agreeable:
            conflicts.append(f"{claim.origin} is {_shown(claim.value)}, but {other} is {_shown(standing)}")
            ways_out.append(claim.way_out)
        elif other is None and claim.agrees_with is None:
            values[claim.name], origins[claim.name] = claim.value, claim.origin
    if conflicts:
        advice = "; ".join(dict.fromkeys(ways_out))
        raise UsageError(f"settings disagree: {'; '.join(conflicts)}. {advice[0].upper()}{advice[1:]}.")
    try:
        return dataclasses.replace(settings, **values, origins=origins)
    except UsageError as error:
        source = next((origins[name] for name in values if str(error).startswith(f"--{name} ")), "the launch config")
        raise UsageError(f"{source}: {error}") from error


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
