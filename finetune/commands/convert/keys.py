"""The keys of another tool's config. Reading a key removes it, so those that nothing read can be reported."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from engines.errors import UsageError
from finetune.flags.hf_trainer import BOOLEANS

T = TypeVar("T")

_SWITCHES = BOOLEANS | {"on": True, "off": False}
_NULLS: tuple[Any, ...] = ("", "~", "null", "Null", "NULL", [], {})


class Keys:
    """A mapping in a config file, whose scalars are all text. Errors never quote a value, which may be a secret."""

    def __init__(self, content: Mapping[str, Any], file: str, path: str = "") -> None:
        self.file, self.path = file, path
        content = self._with_merges(content)
        self._values = {key: value for key, value in content.items() if value not in _NULLS}
        self.idle = [key for key in content if key not in self._values]
        """The keys that ask for nothing: they are empty, or a switch at its default."""

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, key: str) -> Any:
        return self._values.pop(key, None)

    def text(self, key: str, default: T) -> str | T:
        if (value := self.take(key)) is None:
            return default
        return value if isinstance(value, str) else self.refuse(key, "a single value")

    def boolean(self, key: str) -> bool:
        value = _SWITCHES.get(self.required(key).lower())
        return self.refuse(key, "true or false") if value is None else value

    def switch(self, key: str, default: bool = False) -> bool:
        """A boolean that needs converting only if it is not the default."""
        if key not in self:
            return default
        if (value := self.boolean(key)) == default:
            self.idle.append(key)
        return value

    def number(self, key: str, default: T) -> float | T:
        if key not in self:
            return default
        value = as_number(self.take(key))
        return self.refuse(key, "a number, 0 or more") if value is None or value < 0 else value

    def count(self, key: str, default: T) -> int | T:
        if key not in self:
            return default
        value = as_number(self.take(key))
        return int(value) if value and value > 0 and value.is_integer() else self.refuse(key, "a whole number above 0")

    def texts(self, key: str) -> list[str]:
        items = self._items(key)
        return items if all(isinstance(item, str) for item in items) else self.refuse(key, "a list of single values")

    def comma_separated(self, key: str) -> list[str]:
        return [part.strip() for text in self.texts(key) for part in text.split(",") if part.strip()]

    def mapping(self, key: str) -> "Keys":
        value = self.take(key) or {}
        return Keys(value, self.file, self.name(key)) if isinstance(value, dict) else self.refuse(key, "a mapping")

    def entries(self, key: str) -> list["Keys"]:
        """A list of data sets, in which a bare name is a `path`."""
        items = [{"path": item} if isinstance(item, str) else item for item in self._items(key)]
        if not all(isinstance(item, dict) for item in items):
            self.refuse(key, "a list of mappings")
        return [Keys(item, self.file, f"{self.name(key)}[{index}]") for index, item in enumerate(items)]

    def required(self, key: str) -> str:
        return self.text(key, None) or self.refuse(key, "given")

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise UsageError(f"{self.file}: {self.name(key):.200} must be {wanted}. Correct it, and convert again.")

    def _items(self, key: str) -> list[Any]:
        value = self.take(key) or []
        return value if isinstance(value, list) else [value]

    def _with_merges(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Apply YAML's `<<: *anchor`, which a loader that keeps scalars as text leaves as a key."""
        bases = content.get("<<", [])
        merged: dict[str, Any] = {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            merged |= self._with_merges(base) if isinstance(base, dict) else self.refuse("<<", "a mapping")
        return merged | {key: value for key, value in content.items() if key != "<<"}


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) and abs(number) < 2**63 else None


def is_off(value: Any) -> bool:
    return value is None or str(value).lower() in ("false", "no", "off", "none") or as_number(value) == 0


def is_same(value: Any, other: str) -> bool:
    """Whether two values are equal however they are spelled, as `False` and `no`, or `1` and `1.0`."""
    if is_off(other or None):
        return is_off(value)
    text = str(value).lower()
    return (
        text == other
        or (other == "true" and _SWITCHES.get(text, False))
        or (as_number(value) or text) == as_number(other)
    )
