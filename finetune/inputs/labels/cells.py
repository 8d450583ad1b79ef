"""One row's texts and label, checked but not yet interpreted."""

import ast
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from finetune.inputs.labels.columns import Columns
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.rows import SPREADSHEET_ERRORS, Place, RowErrors

# A label as the file has it, as text: one value, or a list of them.
RawLabel = str | tuple[str, ...]

_USUAL_LABEL_DELIMITERS = re.compile("[,;|]")
_MAX_LIST_CHARACTERS = 100_000


class BadCell(Exception):
    """`cause` completes a sentence that starts with the column's name. A cell that `is_blank` has no value."""

    def __init__(self, column: str, cause: str, *, is_blank: bool = False) -> None:
        super().__init__(column, cause)
        self.column = column
        self.cause = cause
        self.is_blank = is_blank

    def report(self, errors: RowErrors, place: Place) -> None:
        errors.add(place, self.cause, field=self.column, is_blank=self.is_blank)


def texts_of(fields: Mapping[str, Any], columns: Columns, may_be_empty: bool) -> list[str]:
    texts = []
    for joined in columns.texts:
        parts = [part for name in joined if (part := _text(fields.get(name), name)).strip()]
        if not parts and not (may_be_empty and joined[0] in fields):
            raise BadCell(joined[0], "is empty" if joined[0] in fields else "is missing", is_blank=True)
        texts.append(" ".join(parts))
    return texts


def label_of(fields: Mapping[str, Any], columns: Columns, options: ClassifyDataOptions) -> RawLabel:
    if len(columns.labels) > 1:
        return tuple(_scalar(_required(fields, name), name) for name in columns.labels)
    (name,) = columns.labels
    value = _required(fields, name)
    if isinstance(value, str) and options.problem_type in (None, "multi_label_classification"):
        value = _as_list(value, options)
    return tuple(_scalar(item, name) for item in value) if isinstance(value, list) else _scalar(value, name)


def normalise_label(label: str) -> str:
    """The label without invisible differences: spaces at the ends, and how an accent is encoded."""
    return label.strip() if label.isascii() else unicodedata.normalize("NFC", label).replace("\xa0", " ").strip()


def _required(fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields:
        raise BadCell(name, "is missing", is_blank=True)
    return fields[name]


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        if value in SPREADSHEET_ERRORS:
            raise BadCell(name, f"is {value}, a spreadsheet's error")
        return value
    if _is_absent(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BadCell(name, f"must be text, not {value!r:.60}")


def _scalar(value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise BadCell(name, f"must be a name, a number or a list of them, not {value!r:.60}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _is_absent(value) or not text.strip():
        raise BadCell(name, "is empty", is_blank=True)
    if text in SPREADSHEET_ERRORS:
        raise BadCell(name, f"is {text}, a spreadsheet's error")
    return text


def _is_absent(value: Any) -> bool:
    # pandas writes NaN for a missing value of any type.
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_list(cell: str, options: ClassifyDataOptions) -> list[Any] | str:
    text = cell.strip()
    if text.startswith("[") and text.endswith("]") and (items := _written_list(text)) is not None:
        return items
    if options.problem_type is None:
        return cell
    parts = text.split(options.label_delimiter) if options.label_delimiter else _USUAL_LABEL_DELIMITERS.split(text)
    return [part.strip() for part in parts if part.strip()]


def _written_list(text: str) -> list[Any] | None:
    """A list as pandas writes one into a cell: ['a', 'b'], or, from a numpy array, ['a' 'b'] and [0 1 0]."""
    item = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?"""
    if len(text) > _MAX_LIST_CHARACTERS or re.sub(item, "", text[1:-1]).strip(", \n"):
        return None
    try:
        return [ast.literal_eval(found) for found in re.findall(item, text)]
    except (SyntaxError, ValueError):
        return None
