"""The rows inside a JSON file that is one object: under a key, or laid out in one of the ways of pandas."""

from typing import Any

from finetune.inputs.rows import column_key


def rows_within(document: dict[str, Any], known: frozenset[str]) -> tuple[list[Any], str] | None:
    """The rows and where they were found, or None if the object is itself a row."""
    values = list(document.values())
    if _names_any(document, known):
        rows = _from_columns(document, known)
        return None if rows is None else (rows, "across its columns")
    lists = [key for key, value in document.items() if isinstance(value, list) and _are_rows(value, known)]
    if len(lists) == 1:
        return document[lists[0]], f'under "{lists[0]}"'
    if _is_numbered(document) and _are_rows(values, known):
        return values, "under their numbers"
    names, cells = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(cells, list) and _names_any(names := list(map(str, names)), known):
        return [_named(row, names) for row in cells], 'under "data"'
    return None


def _from_columns(columns: dict[str, Any], known: frozenset[str]) -> list[Any] | None:
    """As `DataFrame.to_json` writes by default, {"text": {"0": ...}}, or as lists, {"text": [...]}."""
    first, *others = columns.values()
    if _is_numbered(first) and all(isinstance(other, dict) and other.keys() == first.keys() for other in others):
        return [{name: cells[number] for name, cells in columns.items()} for number in first]
    if not all(isinstance(cells, list) and 0 < len(cells) == len(first) for cells in columns.values()):
        return None
    # A lone row can be all lists too, but of messages or of token ids.
    if not any(column_key(name) in known and isinstance(cells[0], str) for name, cells in columns.items()):
        return None
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _named(row: Any, names: list[str]) -> Any:
    """A row of another width is left as it is, to be reported."""
    return dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row


def _are_rows(values: list[Any], known: frozenset[str]) -> bool:
    return bool(values) and isinstance(values[0], dict) and _names_any(values[0], known)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _names_any(names: list[str] | dict[str, Any], known: frozenset[str]) -> bool:
    return not known.isdisjoint(map(column_key, names))
