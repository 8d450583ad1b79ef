"""CSV, TSV and their relatives."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from engines.errors import UsageError
from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, lines_of, text_chunks
from finetune.inputs.readers.dialect import find_delimiter, has_space_after, quotes_enclose_cells
from finetune.inputs.readers.header import SAMPLE_RECORDS, Record
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, Reading
from finetune.inputs.readers.table import table_rows
from finetune.inputs.rows import Place, Row

_QUOTING_SAMPLE_LINES = 2000
_SEARCHED_CHARACTERS = 10_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.I)

_Line = tuple[int, str]


def read_delimited(reading: Reading, usual_delimiter: str) -> Iterator[Row]:
    # The csv module has one limit for the whole process, and its default refuses a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    options = reading.options
    lines: Iterator[_Line] = enumerate(lines_of(text_chunks(reading), reading.path), 1)
    head = list(islice(lines, SAMPLE_RECORDS))
    delimiter = options.delimiter
    if head and (hint := _EXCEL_HINT.fullmatch(head[0][1])):
        delimiter, head = delimiter or hint[1], head[1:]
    sample = [text for _, text in head]
    delimiter = delimiter or find_delimiter(sample, usual_delimiter, reading)
    lines = chain(head, lines)

    if options.quoted_cells is False:
        records = _literal_records(lines, delimiter)
    elif options.quoted_cells or delimiter != "\t":
        records = _quoted_records(lines, delimiter, reading, has_space_after(delimiter, sample))
    else:
        records = _tab_records(lines, reading)
    return table_rows(_decodable(records, reading), reading, str(reading.path), is_sheet=False)


def _literal_records(lines: Iterator[_Line], delimiter: str) -> Iterator[Record]:
    for number, text in lines:
        yield Record(number, text.removesuffix("\n").split(delimiter))


def _tab_records(lines: Iterator[_Line], reading: Reading) -> Iterator[Record]:
    """Both ways of quoting agree up to the first quote, so the choice is made there, however late that is."""
    width = 0
    for number, text in lines:
        if '"' in text:
            break
        cells = text.removesuffix("\n").split("\t")
        width = len(cells) if text.strip() else width
        yield Record(number, cells)
    else:
        return
    ahead = [(number, text), *islice(lines, _QUOTING_SAMPLE_LINES)]
    if quotes_enclose_cells([text for _, text in ahead], width, is_whole=len(ahead) <= _QUOTING_SAMPLE_LINES):
        reading.say("taking double quotes to enclose cells (--quoted_cells false keeps them)")
        yield from _quoted_records(chain(ahead, lines), "\t", reading, skip_space=False)
    else:
        reading.say("taking double quotes as ordinary text (--quoted_cells)")
        yield from _literal_records(chain(ahead, lines), "\t")


def _quoted_records(lines: Iterator[_Line], delimiter: str, reading: Reading, skip_space: bool) -> Iterator[Record]:
    loader = _Feed(lines)
    reader = csv.reader(loader, delimiter=delimiter, strict=True, skipinitialspace=skip_space)
    while True:
        loader.taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            _refuse_backslash_escapes(loader.taken, delimiter, reading)
            reading.faults.add(
                Place(str(reading.path), loader.taken[0][0]),
                "a double quote opens a cell and none closes it at the cell's end. "
                'Write a quote inside a cell as "", or pass --quoted_cells false if quotes are ordinary text',
            )
            # The open quote may have swallowed good rows.
            loader.returned.extendleft(reversed(loader.taken[1:]))
        else:
            yield Record(loader.taken[0][0], cells)


def _refuse_backslash_escapes(record: list[_Line], delimiter: str, reading: Reading) -> None:
    """Spark writes them by default. Its backslashes cannot be told from those of the text, so they are not read."""
    number, text = record[0]
    quoted_cell = rf'(^|{re.escape(delimiter)})"[^"]*\\"[^"]*\\"'
    if not reading.faults.skip_bad_rows and re.search(quoted_cell, text[:_SEARCHED_CHARACTERS]):
        raise UsageError(
            f'{reading.path}, line {number} writes a quote as \\", as Spark does, and CSV as "". '
            """Write the file again with .option("escape", '"'), or as Parquet."""
        )


class _Feed:
    """Lines for `csv.reader`, which remembers those of the current record and can take them back."""

    def __init__(self, lines: Iterator[_Line]) -> None:
        self._lines = lines
        self.taken: list[_Line] = []
        self.returned: deque[_Line] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else next(self._lines)
        self.taken.append(line)
        return line[1]


def _decodable(records: Iterator[Record], reading: Reading) -> Iterator[Record]:
    for record in records:
        if any(map(is_undecodable, record.cells)):
            reading.faults.add(Place(str(reading.path), record.number), UNDECODABLE)
        else:
            yield record
