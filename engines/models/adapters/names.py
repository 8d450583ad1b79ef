"""Modules and experts as flags and peft name them: by the ends of their names."""

from collections.abc import Collection, Iterable

from engines.errors import UsageError

# What the parts of a fused weight are called in a dense model, and in Mixtral's files.
PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}


def matching(ends: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if matching_ends(name, ends)]


def matching_ends(name: str, ends: Collection[str]) -> list[str]:
    return [end for end in ends if f".{name}".endswith(f".{end}")]


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def aliases_of(weight: str) -> list[str]:
    """The names by which a flag may ask for an experts' weight."""
    owner, _, key = weight.rpartition(".")
    if key == "weight":
        return [owner]
    return [weight, *(f"{owner}.{part}" for parts in PARTS.get(key, ()) for part in parts)]


def check_names(flag: str, ends: Iterable[str], names: Collection[str]) -> None:
    """peft passes over a name that matches nothing, so long as another one does."""
    if unknown := [end for end in ends if not matching([end], names)]:
        known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
        raise UsageError(
            f"{flag}: {unknown[0]!r} names no module that can train this way. Choose from {', '.join(known)}."
        )
