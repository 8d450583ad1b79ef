"""Matches modules and experts by name suffix, as flags and peft do. It does not import peft, which is slow to load."""

from collections.abc import Collection, Iterable

from engines.errors import UsageError

# What the parts of a fused weight are called in a dense model, and in Mixtral's files.
PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}


def matching(suffixes: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if matching_ends(name, suffixes)]


def matching_ends(name: str, suffixes: Collection[str]) -> list[str]:
    return [suffix for suffix in suffixes if f".{name}".endswith(f".{suffix}")]


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def aliases_of(weight: str) -> list[str]:
    """Return the names by which a flag may refer to a fused experts' weight."""
    owner, _, key = weight.rpartition(".")
    if key == "weight":
        return [owner]
    return [weight, *(f"{owner}.{part}" for parts in PARTS.get(key, ()) for part in parts)]


def check_names(flag: str, suffixes: Iterable[str], names: Collection[str]) -> None:
    """Refuse a name that matches nothing. peft would ignore it, as long as another name matches."""
    if unknown := [suffix for suffix in suffixes if not matching([suffix], names)]:
        known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
        raise UsageError(
            f"{flag}: {unknown[0]!r} names no module that can train this way. Choose from {', '.join(known)}."
        )
