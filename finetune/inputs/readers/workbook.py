"""Excel workbooks. Cells are read as text, like those of any other table."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError

from engines.errors import UsageError
from finetune.inputs.readers.decoding import seekable
from finetune.inputs.readers.header import MAX_TITLE_RECORDS, RawRow, filled_width, known_names
from finetune.inputs.readers.reading import Reading
from finetune.inputs.readers.table import table_rows
from finetune.inputs.rows import Row

# How Excel writes the control characters that XML cannot hold.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


def read_workbook(reading: Reading) -> Iterator[Row]:
    with seekable(reading.path) as file:
        try:
            with closing(_load(file, reading)) as workbook:
                sheet = _choose_sheet(workbook.worksheets, reading)
                source = f'{reading.path}, sheet "{sheet.title}"'
                yield from table_rows(_records(sheet), reading, source, is_sheet=True)
        except (zipfile.BadZipFile, zlib.error, ParseError) as error:
            raise _damaged(reading, error) from error


def _load(file: Any, reading: Reading) -> Any:
    import openpyxl

    with warnings.catch_warnings():
        # They are about styles and extensions that would be lost on saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            return openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (KeyError, ValueError) as error:
            raise _damaged(reading, error) from error


def _damaged(reading: Reading, error: Exception) -> UsageError:
    return UsageError(f"{reading.path} is damaged or not a workbook ({error}). Save it again as .xlsx or CSV.")


def _choose_sheet(sheets: list[Any], reading: Reading) -> Any:
    titles = ", ".join(f'"{sheet.title}"' for sheet in sheets)
    if (wanted := reading.options.sheet) is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == wanted.strip().casefold():
                return sheet
        raise UsageError(f"--sheet {wanted}: {reading.path} has no such sheet, only {titles}.")
    if len(sheets) == 1:
        return sheets[0]
    scores = [_likelihood(sheet, reading.known) for sheet in sheets]
    best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(best) > 1 and any(max(scores)):
        raise UsageError(f"{reading.path} has several sheets that could hold the data. Pass --sheet: {titles}.")
    reading.log_guess(f'reading the sheet "{best[0].title}" of {titles} (--sheet)')
    return best[0]


def _likelihood(sheet: Any, known: frozenset[str]) -> tuple[bool, bool, bool]:
    """Coarse on purpose: between two sheets that both have known columns, only the user can choose."""
    top = list(islice(_records(sheet), MAX_TITLE_RECORDS + 1))
    return (
        bool(top) and sheet.sheet_state == "visible",
        any(known_names(record.cells, known) for record in top),
        len(top) > 1 and any(filled_width(record.cells) > 1 for record in top),
    )


def _records(sheet: Any) -> Iterator[RawRow]:
    # Some programs record a wrong size for a sheet, and openpyxl would stop there.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell) for cell in row]
        if filled_width(cells):
            yield RawRow(number, cells)


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() if set(cell.number_format) == {"0"}:
            # A code such as 007 is kept as the number 7, with a format that pads it.
            return str(value).zfill(len(cell.number_format))
        case float():
            # Excel shows fifteen digits; the rest are rounding noise.
            return f"{value:.15g}"
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case _:
            return str(value)
