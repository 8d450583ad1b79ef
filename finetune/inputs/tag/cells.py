"""Reading a cell as words, as tags or as labelled spans."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engines.objectives.tagging.entities import OUTSIDE, PREFIXED
from finetune.inputs.chat.records import BadRow, WrongShape
from finetune.inputs.chat.values import parsed, read_text, shown

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0)?")
_KEYS = {
    "start": ("start", "start_offset", "begin", "start_char"),
    "end": ("end", "end_offset", "end_char"),
    "label": ("label", "labels", "type", "entity_group", "entity", "tag"),
}


class LabelledSpan(NamedTuple):
    """The characters from `start` up to `end`, exclusive."""

    start: int
    end: int
    label: str


def holds_spans(items: Any) -> bool:
    return isinstance(items, dict) or (
        isinstance(items, list) and any(isinstance(i, dict | list | tuple) for i in items)
    )


def read_words(value: Any, column: str) -> list[str]:
    """A list, or a text with spaces between its words."""
    items = parsed(value)
    # "[ 1 ]" is three words.
    if isinstance(value, str) and not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        return value.split()
    if not isinstance(items, list):
        raise BadRow(f'"{column}" is missing.' if value is None else f'"{column}" must be a list, not {shown(value)}.')
    return [read_text(item, f'word {number} of "{column}"') for number, item in enumerate(items, 1)]


def read_tags(items: Any, column: str, names: Sequence[str]) -> list[str]:
    """A list, or a text with spaces or commas between its tags. `names` are those of tags that are numbers."""
    if isinstance(items, str) and not items.lstrip().startswith("["):
        # A comma alone is a part of speech.
        items = items.split() if not re.search(r"\w,", items) else items.split(",")
    if not isinstance(items, list):
        raise BadRow(f'"{column}" is missing.' if items is None else f'"{column}" must be a list, not {shown(items)}.')
    if items and not names and all(_WHOLE_NUMBER.fullmatch(str(item)) for item in items):
        raise WrongShape(
            f'"{column}" has numbers, and the data does not say which tags they stand for. Pass --class_file with the '
            "tags in the order of their numbers, one per line: O, B-PER, I-PER and so on."
        )
    return [normalised(_name(item, f'tag {number} of "{column}"', names)) for number, item in enumerate(items, 1)]


def normalised(tag: str) -> str:
    """Give O, and a prefix such as B-, their usual case."""
    capitalised = tag[:1].upper() + tag[1:]
    return capitalised if capitalised == OUTSIDE or PREFIXED.fullmatch(capitalised) else tag


def read_spans(items: Any, column: str, text: str, names: Sequence[str]) -> list[LabelledSpan]:
    """Objects or [start, end, label] lists, in any order. They are returned in the text's order, each once."""
    if isinstance(items, dict):
        items = _transposed(items, column)
    return sorted({_span(item, f'span {number} of "{column}"', text, names) for number, item in enumerate(items, 1)})


def _transposed(columns: Mapping[str, Any], column: str) -> list[Any]:
    """`datasets` stores a list of objects as an object of lists. spaCy's old format has the list under "entities"."""
    if list(columns) == ["entities"] and isinstance(columns["entities"], list):
        return columns["entities"]
    if not all(isinstance(values, list) for values in columns.values()):
        return [columns]
    if len(set(map(len, columns.values()))) > 1:
        raise BadRow(f'the lists in "{column}" differ in length.')
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _span(item: Any, where: str, text: str, names: Sequence[str]) -> LabelledSpan:
    stated = None
    values = item
    if isinstance(item, dict):
        values = [next((item[key] for key in keys if key in item), None) for keys in _KEYS.values()]
        stated = item.get("text")
    if not isinstance(values, list | tuple) or len(values) != len(_KEYS) or None in values:
        raise BadRow(f"{where} must have a start, an end and a label, but is {shown(item)}.")
    if not all(_WHOLE_NUMBER.fullmatch(str(offset)) for offset in values[:2]):
        raise BadRow(f"the start and end of {where} must be whole numbers, but it is {shown(item)}.")
    (start, end), label = (int(float(offset)) for offset in values[:2]), values[2]
    if not 0 <= start < end <= len(text):
        raise BadRow(f"{where} goes from {start} to {end}, which is no part of a text of {len(text):,} characters.")
    if isinstance(stated, str) and stated.strip() != text[start:end].strip():
        raise BadRow(f"{where} is {shown(stated)}, but from {start} to {end} the text has {shown(text[start:end])}.")
    # Label Studio writes a list of one.
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    return LabelledSpan(start, end, _name(label, f"the label of {where}", names))


def _name(value: Any, where: str, names: Sequence[str]) -> str:
    name = read_text(value, where).strip()
    if not name or not name.isprintable():
        raise BadRow(f"{where} is {shown(value)}, which is no name." if name else f"{where} is empty.")
    if not _WHOLE_NUMBER.fullmatch(name) or (isinstance(value, str) and name in names):
        return name
    if not names:
        raise BadRow(f"{where} is the number {name}, which has no name (--class_file gives names to numbers).")
    if not 0 <= (number := int(float(name))) < len(names):
        raise BadRow(f"{where} is {number}, but the names are numbered from 0 to {len(names) - 1}.")
    return names[number]
