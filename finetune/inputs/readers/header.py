"""Which of a table's first records names its columns, if any does."""

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from finetune.inputs.rows import column_key

SAMPLE_RECORDS = 200
MAX_TITLE_RECORDS = 20

_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_SENTENCE_END = tuple(".!?。！？")  # noqa: RUF001
_MAX_NAME_LENGTH = 64


class Record(NamedTuple):
    """The cells of a line or of a sheet's row, and the number of the line or row on which they start."""

    number: int
    cells: list[str]


class Layout(NamedTuple):
    """`position` is the header's among the sample, or None where the table has no header."""

    position: int | None
    is_guess: bool = False


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def known_names(cells: Sequence[str], known: frozenset[str]) -> int:
    return len(known & {column_key(cell) for cell in cells if len(cell) <= _MAX_NAME_LENGTH})


def find_header(sample: Sequence[Record], known: frozenset[str]) -> Layout | None:
    """`sample` holds the first records that are not empty. None means that there is no telling."""
    if (index := _named_header(sample, known)) is not None:
        return Layout(index)
    index = _below_title(sample)
    evidence = _header_evidence(sample[index].cells, sample[index + 1 :])
    if evidence > 0:
        return Layout(index, is_guess=True)
    # With no header to mark the end of a title, what looks like one is more likely a broken row, and is reported.
    return Layout(None) if evidence < 0 else None


def _named_header(sample: Sequence[Record], known: frozenset[str]) -> int | None:
    """The record with the most known names. A data row can have one too, where a class is called "question"."""
    best, most = None, 0
    for index, record in enumerate(sample[: MAX_TITLE_RECORDS + 1]):
        count = known_names(record.cells, known)
        if count <= most:
            continue
        below = [other for other in sample[index + 1 :] if other.cells != record.cells]
        stands_first = index <= _below_title(sample) and _filled(record) >= min(2, _usual_filled(sample))
        if count > 1 or (stands_first and not _repeats_known_name(record.cells, below, known)):
            best, most = index, count
    return best


def _repeats_known_name(cells: Sequence[str], below: Sequence[Record], known: frozenset[str]) -> bool:
    """Whether a known name is in fact one of its column's values, in a row that otherwise reads as data."""
    is_value = any(column_key(cell) in known and cell in _column(below, index) for index, cell in enumerate(cells))
    return is_value and _header_evidence(cells, below) < 0


def _below_title(sample: Sequence[Record]) -> int:
    """A title is narrower than the table, or is a few lines that an empty one sets apart from a likely header."""
    usual = _usual_filled(sample)
    top = sample[: MAX_TITLE_RECORDS + 1]
    first_wide = next((index for index, record in enumerate(top) if _filled(record) >= min(usual, 2)), 0)
    for index in range(first_wide + 1, len(top) - 1):
        above = top[first_wide:index]
        if any(_filled(record) > 2 for record in above):
            break
        is_set_apart = top[index].number > top[index - 1].number + 1 and all(map(_is_name, top[index].cells))
        is_wider = _filled(top[index]) >= usual > 2
        if (is_set_apart or is_wider) and _header_evidence(top[index].cells, sample[index + 1 :]) > 0:
            return index
    return first_wide


def _header_evidence(cells: Sequence[str], below: Sequence[Record]) -> int:
    """Positive if the cells are unlike the columns below them, negative if they belong there."""
    return sum(_cell_evidence(cell.strip(), _column(below, index)) for index, cell in enumerate(cells) if cell.strip())


def _cell_evidence(cell: str, column: Sequence[str]) -> int:
    if cell in column or _NUMBER.fullmatch(cell):
        return -2
    if len(column) > 1 and sum(bool(_NUMBER.fullmatch(value)) for value in column) >= 0.9 * len(column):
        return 3
    if not _is_name(cell):
        return -2
    if not column:
        return 0
    # Where every other value of a column recurs, a value that stands alone is not one of them.
    is_categorical = len(column) >= 4 * len(set(column))
    is_far_shorter = 2 * len(cell) < statistics.median(map(len, column)) and len(cell) <= min(map(len, column))
    return int(is_categorical or is_far_shorter)


def _is_name(cell: str) -> bool:
    return len(cell) <= _MAX_NAME_LENGTH and len(cell.split()) <= 4 and not cell.rstrip().endswith(_SENTENCE_END)


def _column(records: Sequence[Record], index: int) -> list[str]:
    return [cell for record in records if index < len(record.cells) and (cell := record.cells[index].strip())]


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def _usual_filled(sample: Sequence[Record]) -> int:
    return statistics.median_high(map(_filled, sample[len(sample) // 2 :]))
