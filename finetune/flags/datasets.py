"""The entries of `datasets:` in a config file, in our spelling, TRL's or Axolotl's.

An entry is kept as a JSON object, so that a command line can carry it: `--datasets '{"train_file": "a.jsonl"}'`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.options import option
from engines.system.nesting import load_json

_EXAMPLE = "{train_file: chats.jsonl, weight: 3}"
_SPELLINGS = {
    **dict.fromkeys(("file", "files", "train_files", "data_files"), "train_file"),
    **dict.fromkeys(("name", "config", "config_name", "dataset_config", "subset"), "dataset_config_name"),
    **dict.fromkeys(("split", "train_split"), "dataset_train_split"),
    **dict.fromkeys(("max_samples", "num_samples", "cap"), "max_train_samples"),
    "dataset": "dataset_name",
    "revision": "dataset_revision",
    "validation_split": "dataset_validation_split",
    "test_split": "dataset_test_split",
    "field_messages": "messages_column",
    "train_weight": "weight",
}
LOADERS = ("json", "csv", "parquet", "arrow", "text")
_LIKE_FILES = re.compile(r"[*?\[]|://|\.(jsonl?|[ct]sv|txt|parquet|arrow|xlsx|gz|bz2|xz|zst)$", re.IGNORECASE)


@dataclass(frozen=True)
class EntryOptions:
    """The keys of an entry that are not flags."""

    weight: float | None = option(None, "The source's share of the examples.", group="mixtures")
    source_name: str | None = option(None, "What the log and the metrics call the source.", group="mixtures")


def respelled(entry: Any, where: str, flags: Collection[str]) -> dict[str, Any]:
    """Return the entry with flags' names as its keys, and text for its values, as a config file gives them."""
    if isinstance(entry, str):
        entry = _from_json(entry, where) if entry.lstrip().startswith("{") else {"path": entry}
    if not isinstance(entry, dict):
        raise UsageError(f"{where} must be a mapping, such as {_EXAMPLE}, not {entry!r:.200}.")
    result: dict[str, Any] = {}
    for key, value in entry.items():
        if key == "path" and value in LOADERS and "data_files" in entry:
            continue
        if key == "type":
            raise UsageError(
                f"{where}: leave out type. The shape of the data is detected from its columns, or set by keys such as "
                "messages_column, and the top-level chat_template formats the chats of all sources."
            )
        name = key.replace("-", "_")
        name = flag_for_path(str(value), flags) if name == "path" else _SPELLINGS.get(name, name)
        if name in result:
            raise UsageError(f"{where} gives {name} twice, the second time as {key}. Leave one out.")
        result[name] = value
    return result


def flag_for_path(path: str, flags: Collection[str]) -> str:
    """As in `datasets.load_dataset`, a path is a dataset unless it is plainly files."""
    is_files = "dataset_name" not in flags or _LIKE_FILES.search(path) or Path(path).expanduser().is_file()
    return "train_file" if is_files else "dataset_name"


def _from_json(text: str, where: str) -> Any:
    try:
        return _as_text(load_json(text))
    except ValueError as error:
        raise UsageError(f"{where} is not a JSON object ({error}): {text:.200}") from error


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return "null" if value is None else str(value)
