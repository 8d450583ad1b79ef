"""Reading a cell, or a value inside one, as the type that it stands for."""

import ast
import json
import re
from typing import Any

from engines.system.nesting import load_json
from finetune.inputs.chat.records import BadRow

_STRING = r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# A string, which must stay as it is, or the space with which numpy separates the items of an array.
_STRING_OR_GAP = re.compile(rf"{_STRING}|(?<=[\d}}\]])\s++(?=[-\d{{\[])")
# Within an object, numpy writes an array as array([1, 2], dtype=int32).
_STRING_OR_CALL = re.compile(rf"{_STRING}|\barray(?=\(\[)|(?<=\]),\s*+dtype=\w++(?=\))")
# Python would join the strings of such an array into one.
_SPACED_STRINGS = re.compile(rf"\[\s*{_STRING}(?:\s++{_STRING})++\s*\]")
# Python's parser takes hundreds of bytes for each item of a list.
_MAX_PYTHON_CHARACTERS = 4_000_000


def read_list(value: Any, where: str) -> list[Any]:
    if value is None:
        raise BadRow(f"{where} is missing.")
    items = parsed(value)
    if not isinstance(items, list):
        raise BadRow(f"{where} must be a list, not {shown(value)}.")
    return items


def read_text(value: Any, where: str) -> str:
    """Text, or a number that a JSON file or a spreadsheet did not quote."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        raise BadRow(f"{where} is missing.")
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{where} must be text, not {shown(value)}.")


def as_boolean(value: Any) -> bool | None:
    """True or false, also as a table's cell spells them. None for anything else, such as 0 and 1."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def parsed(value: Any) -> Any:
    """The list or object that a string spells as JSON or, as pandas and `datasets` do, as Python. Else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    parsers = [load_json, _python_value, _numpy_list] if len(value) <= _MAX_PYTHON_CHARACTERS else [load_json]
    for parse in parsers:
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def shown(value: Any) -> str:
    """The start of a value, for an error message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def _python_value(text: str) -> Any:
    return ast.literal_eval(f"[{','.join(re.findall(_STRING, text))}]" if _SPACED_STRINGS.fullmatch(text) else text)


def _numpy_list(text: str) -> Any:
    text = _STRING_OR_CALL.sub(lambda found: found[1] or "", text)
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or ",", text))
