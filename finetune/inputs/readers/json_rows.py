"""JSON Lines, a JSON array, or indented objects one after another, whatever the file's suffix."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from engines.errors import UsageError
from engines.system.nesting import MAX_NESTING, nests_too_deep
from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, lines_of, text_chunks
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, DataFile, Reading, column_keys
from finetune.inputs.rows import Place, Row, column_key
from finetune.inputs.which_job import WORD_COLUMNS

# Not strict: a raw tab inside a string can only mean a tab.
_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# How SQuAD's files open, and those that Hugging Face's scripts read with field="data".
_DATA_LIST = re.compile(r'\s*\{\s*(?:"version"\s*:\s*(?:"[^"]*"|[\d.]+)\s*,\s*)?"data"\s*:\s*(?=\[\s*\{)')
_KINDS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}

# A parsed value, its source text, and where it starts.
_Value = tuple[Any, str, Place]


def read_json(reading: Reading) -> Iterator[Row]:
    chunks = text_chunks(reading)
    head = next(chunks, "")
    chunks = chain([head], chunks)
    if head.lstrip().startswith("["):
        values = _Scanner(chunks, reading.path).array()
    elif "data" not in reading.known and (opening := _DATA_LIST.match(head)) and _runs_past(head):
        reading.log_guess('reading the rows under "data"')
        values = _Scanner(chunks, reading.path).array_in_object(opening.end(), reading.known)
    elif _is_indented(head):
        values = _Scanner(chunks, reading.path).sequence()
    else:
        values = _lines(chunks, reading)

    @functools.lru_cache(maxsize=256)
    def keys_of(names: tuple[str, ...]) -> dict[str, str]:
        return column_keys(names, reading.known, reading.path)

    for value, text, place in _unwrapped(values, reading):
        if cause := _row_error(value, text):
            reading.errors.add(place, cause)
        else:
            keys = keys_of(tuple(value))
            yield Row(dict(zip(keys, value.values(), strict=True)), place, spellings=keys)


def _is_indented(head: str) -> bool:
    """Whether the first object runs over several lines, rather than being one line of JSON Lines, valid or not."""
    first, _, rest = head.lstrip().partition("\n")
    first = first.rstrip()
    is_open = first.startswith("{") and first.endswith(("{", "[", ",")) and not first.endswith("},")
    return is_open and (first.endswith("[") or not rest.startswith("{"))


def _runs_past(head: str) -> bool:
    """Whether the first value goes on after a file's first chunk, and so may be too large to hold as one row."""
    try:
        _DECODER.raw_decode(head.lstrip())
    except (RecursionError, ValueError) as error:
        return isinstance(error, json.JSONDecodeError) and _is_incomplete(error)
    return False


def _is_incomplete(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - len("-Infinity")


def _lines(chunks: Iterable[str], reading: Reading) -> Iterator[_Value]:
    source = str(reading.path)
    for number, line in enumerate(lines_of(chunks, reading.path), 1):
        # Joining files with `cat` leaves byte-order marks inside; removing the brackets of an array leaves commas.
        text = line.lstrip("\ufeff").rstrip().removesuffix(",")
        if not text:
            continue
        place = Place(source, number)
        try:
            value = _DECODER.decode(text)
        except RecursionError:
            reading.errors.add(place, TOO_DEEP)
        except ValueError as error:
            reading.errors.add(place, _syntax_error(error))
        else:
            yield value, text, place


class _Scanner:
    """Reads one value at a time from a document that may be far larger than memory."""

    def __init__(self, chunks: Iterator[str], path: DataFile) -> None:
        self._chunks = chunks
        self._source = str(path)
        self._text = ""
        self._at = 0
        self._line = self._start_line = 1

    def sequence(self) -> Iterator[_Value]:
        while self._peek():
            yield *self._value(), Place(self._source, self._start_line)
            self._take(",")

    def array(self) -> Iterator[_Value]:
        yield from self._items()
        if self._peek():
            raise self._error('more follows the end of the array. A row must be an object, as in {"messages": [...]}')

    def array_in_object(self, start: int, known: frozenset[str]) -> Iterator[_Value]:
        """The items of the array at `start`, which must be the last list of rows in the file's one object."""
        self._peek()
        self._move_to(start)
        yield from self._items()
        while self._take(",") and self._peek():
            key, _ = self._value()
            if not (self._take(":") and self._peek()):
                raise self._error(f"{key!r:.40} has no value")
            value, _ = self._value()
            if isinstance(value, list) and _are_rows(value, known):
                raise self._error(f'there are rows under {key!r:.40} as well as under "data"')
        if not self._take("}") or self._peek():
            raise self._error("the file must end with the brace that closes its first object")

    def _items(self) -> Iterator[_Value]:
        self._take("[")
        item = 0
        while not self._take("]"):
            if not self._peek():
                raise self._error("the file ends before the array's closing bracket, so it may be truncated")
            item += 1
            # An array is often one line, so the line number alone would not locate an item.
            yield *self._value(), Place(self._source, item, f"line {self._start_line}, item")
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._error(f"a comma is missing after item {item}")

    def _value(self) -> tuple[Any, str]:
        self._start_line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if _is_incomplete(error) and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._error(_syntax_error(error)) from None
            except ValueError as error:
                raise self._error(_syntax_error(error)) from None
            text = self._text[self._at : end]
            self._move_to(end)
            return value, text

    def _peek(self) -> str:
        """Move to the next character that is not a space, and return it; "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match.group()

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        if found:
            self._at += 1
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        if len(self._text) - self._at > MAX_ROW_CHARACTERS:
            raise self._error(TOO_LONG)
        if chunk := next(self._chunks, ""):
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def _error(self, cause: str) -> UsageError:
        # Unlike a line of JSON Lines, a broken item leaves no safe place to continue from.
        return UsageError(f"{self._source}, line {self._line}: {cause}. Correct the file; no row after it can be read.")


def _unwrapped(values: Iterator[_Value], reading: Reading) -> Iterator[_Value]:
    """The rows inside a file like {"version": 2, "data": [...]}; any other file's values as they are."""
    first = list(islice(values, 2))
    is_one_object = len(first) == 1 and isinstance(first[0][0], dict)
    found = _rows_within(first[0][0], reading.known) if is_one_object else None
    if found is None:
        return chain(first, values)
    rows, where = found
    reading.log_guess(f"reading the rows {where}")
    return ((row, json.dumps(row), Place(str(reading.path), item, "item")) for item, row in enumerate(rows, 1))


def _row_error(value: Any, text: str) -> str | None:
    if not isinstance(value, dict):
        return f'the row is {_KINDS.get(type(value), "a number")}, and must be an object, as in {{"text": "..."}}'
    if text.count("[") + text.count("{") > MAX_NESTING and nests_too_deep(value):
        return TOO_DEEP
    if is_undecodable(text):
        return UNDECODABLE
    if _ESCAPED_SURROGATE.search(text) and is_undecodable(json.dumps(value, ensure_ascii=False)):
        return "the row has half of a \\u surrogate pair, such as an emoji that was split in two"
    return None


def _syntax_error(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error})"
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r})"


def _rows_within(document: dict[str, Any], known: frozenset[str]) -> tuple[list[Any], str] | None:
    """The rows of a one-object file (under a key, or in a pandas layout) and where they are. None if it is a row."""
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
    if isinstance(names, list) and isinstance(cells, list):
        names = list(map(str, names))
        if _names_any(names, known):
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
    # Or of one sentence's words and their tags.
    words = (cells for name, cells in columns.items() if column_key(name) in known and column_key(name) in WORD_COLUMNS)
    if any(all(len(str(cell).split()) < 2 for cell in cells) for cells in words):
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
