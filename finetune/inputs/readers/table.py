"""From a grid of cells, in delimited text or a sheet, to rows with named columns."""

import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise

from engines.errors import UsageError
from finetune.inputs.readers.header import SAMPLE_RECORDS, RawRow, filled_width, find_header
from finetune.inputs.readers.reading import Reading, column_keys
from finetune.inputs.rows import Place, Row, column_key, counted

_END = RawRow(0, [])
_TOTAL = re.compile(r"((Grand|GRAND) )?(Totals?|TOTALS?|total(?=:)|Sum|SUM):?\t[-\d.,\s]+")


def table_rows(records: Iterator[RawRow], reading: Reading, source: str, *, is_sheet: bool) -> Iterator[Row]:
    """Empty records are ignored. A sheet omits a row's trailing empty cells; in text, a short row is an error."""
    unit = "row" if is_sheet else "line"
    records = (record for record in records if any(cell.strip() for cell in record.cells))
    sample = list(islice(records, SAMPLE_RECORDS + (reading.options.header_row or 0)))
    if not sample:
        return
    header, body = _split_header(sample, reading, source, unit)
    keys = _keys(header, body, reading, source)
    min_width = len(keys) if header is None or reading.options.column_names else filled_width(header.cells)
    # Excel ends every line with as many delimiters as its widest row needs, which may come after the sample.
    width = max(len(keys), len(header.cells) if header else min(len(record.cells) for record in body))
    used_width = max(min_width if header else 0, _usual_width(body))
    has_warned = False
    for (number, cells), following in pairwise(chain(body, records, [_END])):
        place = Place(source, number, unit)
        if header is not None and cells == header.cells and len(keys) > 1:
            reading.log_guess("ignoring repeats of the header")
        elif following is _END and _TOTAL.fullmatch("\t".join(cells).strip()):
            reading.errors.add(place, "the last row is a spreadsheet's total, not an example")
        elif len(cells) > width and filled_width(cells) > len(keys):
            hint = "" if is_sheet else ". A cell with the delimiter in it needs double quotes around it"
            reading.errors.add(place, f"the row has {filled_width(cells)} cells, and the table {len(keys)}{hint}")
        elif len(cells) < min_width and not is_sheet:
            reading.errors.add(place, f"the row has {counted(len(cells), 'cell')}, and the table {min_width}")
        else:
            if len(cells) > len(keys) and filled_width(cells) > len(keys):
                keys = column_keys([*keys.values(), *[""] * (filled_width(cells) - len(keys))], reading.known, source)
            if not has_warned and len(cells) > used_width and filled_width(cells) > used_width:
                has_warned = True
                reading.errors.notices.warning(
                    f"{place} has cells in columns with no name, which most rows leave empty. If they are the rest "
                    "of a text that was split, join them to it."
                )
            fields = dict(zip(keys, chain(cells, [""] * (len(keys) - len(cells))), strict=False))
            yield Row(fields, place, spellings=keys)


def _split_header(sample: list[RawRow], reading: Reading, source: str, unit: str) -> tuple[RawRow | None, list[RawRow]]:
    """The header, if there is one, and the records below it."""
    options = reading.options
    if options.header_row == 0:
        return None, sample
    if options.header_row:
        numbers = [record.number for record in sample]
        if options.header_row not in numbers:
            raise UsageError(f"--header_row {options.header_row}: that {unit} of {source} is empty.")
        index = numbers.index(options.header_row)
        return sample[index], sample[index + 1 :]
    found = find_header(sample, reading.known.union(map(column_key, options.column_names)))
    # Whoever names the columns most likely does so because the file does not.
    if options.column_names and (found is None or found.position is None or found.is_guess):
        return None, sample
    if found is None:
        raise UsageError(
            f"{source}, {unit} {sample[0].number} could be a header or a row of data. "
            f"Pass --header_row {sample[0].number} if it names the columns, or --header_row 0 if not."
        )
    if found.position is None:
        reading.log_guess("found no header (--header_row), so the columns are column_1, column_2... (--column_names)")
        if filled_width(sample[0].cells) == 1 < min(_usual_width(sample), len(sample[0].cells)):
            reading.errors.notices.warning(
                f"{source}, {unit} {sample[0].number} fills only its first cell. It is read as a row of data, so "
                "remove it if it is a title."
            )
        return None, sample
    header = sample[found.position]
    if found.position or found.is_guess:
        above = ", and what is above it as a title" if found.position else ""
        reading.log_guess(f"taking {unit} {header.number} as the header{above} (--header_row)")
    return header, sample[found.position + 1 :]


def _keys(header: RawRow | None, body: Sequence[RawRow], reading: Reading, source: str) -> dict[str, str]:
    widest, usual = max((filled_width(record.cells) for record in body), default=0), _usual_width(body)
    names = list(reading.options.column_names)
    if names and len(names) < usual:
        raise UsageError(f"--column_names gives {counted(len(names), 'name')}, and {source} has {usual} columns.")
    if header is None:
        # An empty last cell still has its delimiter, so such a row may be the only kind in the sample.
        full_width = min((len(record.cells) for record in body if filled_width(record.cells) >= usual), default=0)
        return column_keys(names or [""] * max(usual, min(full_width, widest)), reading.known, source)
    if not names:
        names = header.cells[: max(filled_width(header.cells), min(len(header.cells), widest))]
        # R writes row names with no cell above them.
        if len(header.cells) + 1 == usual and _is_index([record.cells[0] for record in body]):
            names = ["", *header.cells]
    return column_keys(names, reading.known, source)


def _usual_width(body: Sequence[RawRow]) -> int:
    return statistics.median_high(filled_width(record.cells) for record in body) if body else 0


def _is_index(cells: Sequence[str]) -> bool:
    return all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells) > 1
