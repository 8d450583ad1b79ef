"""Reads the YAML or JSON file of `--config`, with limits on its size and depth."""

from pathlib import Path
from typing import Any

import yaml

from engines.errors import UsageError
from engines.system.nesting import MAX_NESTING, TOO_DEEP, nests_too_deep

MAX_CHARACTERS = 10_000_000

_TOO_LARGE = f"it is larger than the limit of {MAX_CHARACTERS:,} characters"


def read_config_file(path: Path, flag: str = "--config") -> dict[str, Any]:
    """`flag` is what errors say before the path."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{flag} {path}: {error.strerror}.") from error
    if path.suffix == ".json":
        # JSON is YAML too, but for tabs between its tokens.
        text = text.replace(b"\t", b" ")
    try:
        content = _load(text) or {}
    except yaml.YAMLError as error:
        for mark in (getattr(error, "context_mark", None), getattr(error, "problem_mark", None)):
            if mark is not None:
                # With its buffer, a mark quotes the line, which may hold a token.
                mark.buffer = None
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except ValueError as error:
        raise UsageError(f"{flag} {path}: {error}. It should hold plain `flag_name: value` lines.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `flag_name: value` lines.")
    return content


def _load(text: bytes) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(_TOO_LARGE)
    _check_before_loading(text)
    # Every scalar stays text and is read as a flag's would be; YAML's own rules make "1e-5" text and "no" false.
    content = yaml.load(text, yaml.BaseLoader)
    if nests_too_deep(content):
        raise ValueError(TOO_DEEP)
    return content


def _check_before_loading(text: bytes) -> None:
    """The loader recurses, and a few lines of nested aliases can expand to gigabytes."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if len(opened) > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if total > MAX_CHARACTERS:
            raise ValueError(f"with its aliases written out, {_TOO_LARGE}")
