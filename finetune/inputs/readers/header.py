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


class RawRow(NamedTuple):
    """The cells of a line or of a sheet's row, and the number of the line or row on which they start."""

    number: int
    cells: list[str]


class TableHeader(NamedTuple):
    """`position` is the header's index in the sample, or None where the table has no header."""

    position: int | None
    is_guess: bool = False


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def known_names(cells: Sequence[str], known: frozenset[str]) -> int:
    return len(known & {column_key(cell) for cell in cells if len(cell) <= _MAX_NAME_LENGTH})


def find_header(sample: Sequence[RawRow], known: frozenset[str]) -> TableHeader | None:
    """`sample` holds the first records that are not empty. Returns None if the table is ambiguous."""
    if (index := _named_header(sample, known)) is not None:
        return TableHeader(index)
    index = _below_title(sample)
    evidence = _header_evidence(sample[index].cells, sample[index + 1 :])
    if evidence > 0:
        return TableHeader(index, is_guess=True)
    # With no header to mark the end of a title, what looks like one is more likely a broken row, and is reported.
    return TableHeader(None) if evidence < 0 else None


def _named_header(sample: Sequence[RawRow], known: frozenset[str]) -> int | None:
    """The record with the most known names. A title can have one too, and so can data with a class "question"."""
    best, most = None, 0
    for index, (_, cells) in enumerate(sample[: MAX_TITLE_RECORDS + 1]):
        count = known_names(cells, known)
        if count < max(most, 1) or (best is not None and cells == sample[best].cells):
            continue
        if count == _filled(cells) > 1 and all(_filled(above.cells) == 1 for above in sample[:index]):
            return index
        below = [other for other in sample[index + 1 :] if other.cells != cells]
        stands_out = all(map(_is_name, cells)) and _header_evidence(cells, below) > 0 and _is_wide(cells, sample)
        is_likely = count > most and (count > 1 or index == _below_title(sample))
        if stands_out or (is_likely and not _repeats_known_name(cells, below, known)):
            best, most = index, count
    return best


def _repeats_known_name(cells: Sequence[str], below: Sequence[RawRow], known: frozenset[str]) -> bool:
    """Whether a known name is in fact one of its column's values, in a row that otherwise reads as data."""
    is_value = any(column_key(cell) in known and cell in _column(below, index) for index, cell in enumerate(cells))
    return is_value and _header_evidence(cells, below) < 0


def _below_title(sample: Sequence[RawRow]) -> int:
    """A title is narrower than the table, or is a few lines that an empty one sets apart from a likely header."""
    usual = _usual_filled(sample)
    top = sample[: MAX_TITLE_RECORDS + 1]
    first_wide = next((index for index, record in enumerate(top) if _is_wide(record.cells, sample)), 0)
    for index in range(first_wide + 1, len(top) - 1):
        above = top[first_wide:index]
        if any(_filled(record.cells) > 2 for record in above):
            break
        is_set_apart = top[index].number > top[index - 1].number + 1 and all(map(_is_name, top[index].cells))
        is_wider = _filled(top[index].cells) >= usual > 2
        if (is_set_apart or is_wider) and _header_evidence(top[index].cells, sample[index + 1 :]) > 0:
            return index
    return first_wide


def _header_evidence(cells: Sequence[str], below: Sequence[RawRow]) -> int:
    """Positive if the cells are unlike the columns below them, negative if they belong there."""
    return sum(_cell_evidence(cell.strip(), _column(below, index)) for index, cell in enumerate(cells) if cell.strip())


def _cell_evidence(cell: str, column: Sequence[str]) -> int:
    if cell in column or _NUMBER.fullmatch(cell):
        return -2
    if len(column) > 1 and sum(bool(_NUMBER.fullmatch(value)) for value in column) >= 0.9 * len(column):
        return 3
    if not _is_name(cell):
        return -3
    if not column:
        return 0
    # Where every other value of a column recurs, a value that stands alone is not one of them.
    is_categorical = len(column) >= 4 * len(set(column))
    is_far_shorter = 2 * len(cell) < statistics.median(map(len, column)) and len(cell) <= min(map(len, column))
    return int(is_categorical or is_far_shorter)


def _is_name(cell: str) -> bool:
    return len(cell) <= _MAX_NAME_LENGTH and len(cell.split()) <= 4 and not cell.rstrip().endswith(_SENTENCE_END)


def _column(records: Sequence[RawRow], index: int) -> list[str]:
    return [cell for record in records if index < len(record.cells) and (cell := record.cells[index].strip())]


def _is_wide(cells: Sequence[str], sample: Sequence[RawRow]) -> bool:
    """Whether the cells span the table, as a title does not. An index column has no name above it."""
    usual_width = statistics.median_high(filled_width(record.cells) for record in sample[len(sample) // 2 :])
    return _filled(cells) >= min(_usual_filled(sample), 2) or filled_width(cells) >= usual_width


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_filled(sample: Sequence[RawRow]) -> int:
    return statistics.median_high(_filled(record.cells) for record in sample[len(sample) // 2 :])
