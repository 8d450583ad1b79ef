"""Noticing cells that list several labels, where no flag says so: 4,27 may be two classes, or a decimal."""

import re
from collections import Counter
from collections.abc import Collection

from finetune.inputs.labels.numbers import is_number

_ID = "(?:0|[1-9][0-9]{0,8})"
# A few other values are mistakes, and do not change what the column is.
_MOSTLY = 0.75


def find_label_list(counts: Counter[str], class_names: Collection[str]) -> tuple[str, str] | None:
    """A value that seems to list labels, and its delimiter. `counts` are a column's; its classes may be known."""
    unknown = [value for value in counts if value not in class_names]
    for delimiter in ",;| ":
        joined = [value for value in unknown if delimiter in value]
        for value in joined:
            if all(part.strip() in class_names for part in value.split(delimiter)):
                return value, delimiter
        if joined and (ids := _list_of_ids(counts, joined, delimiter)):
            return ids, delimiter
    return None


def _list_of_ids(counts: Counter[str], joined: list[str], delimiter: str) -> str | None:
    form = re.compile(rf"{_ID}(?:{re.escape(delimiter)} ?{_ID})*")
    ids = {value: re.findall("[0-9]+", value) for value in counts if form.fullmatch(value)}
    if sum(counts[value] for value in ids) < _MOSTLY * counts.total():
        return None
    numbers = [value for value in joined if is_number(value)]
    # No list has 0,05 or 7,7.
    if any(value not in ids or len(set(ids[value])) < len(ids[value]) for value in numbers):
        return None
    if certain := next((value for value in joined if value in ids and not is_number(value)), None):
        return certain
    # An id that comes second in one row comes first in others. Decimal places do not, but for the 5 of halves.
    firsts, seconds = {parts[0] for parts in ids.values()}, {ids[value][1] for value in numbers}
    if seconds - {"5"} and 2 * len(seconds & firsts) >= len(seconds):
        return numbers[0]
    return None
