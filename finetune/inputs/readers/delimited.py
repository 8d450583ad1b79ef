"""Delimited text such as CSV and TSV: detecting its delimiter and quoting, and reading its cells."""

import csv
import re
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from engines.errors import UsageError
from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, lines_of, text_chunks
from finetune.inputs.readers.header import MAX_TITLE_RECORDS, SAMPLE_RECORDS, RawRow, filled_width, known_names
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, Reading
from finetune.inputs.readers.table import table_rows
from finetune.inputs.rows import Place, Row

_QUOTING_SAMPLE_LINES = 2000
_SEARCHED_CHARACTERS = 10_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.I)

_Line = tuple[int, str]
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}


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
    delimiter = delimiter or _find_delimiter(sample, usual_delimiter, reading)
    lines = chain(head, lines)

    if options.quoted_cells is False:
        records = _literal_records(lines, delimiter)
    elif options.quoted_cells or delimiter != "\t":
        records = _quoted_records(lines, delimiter, reading, _has_space_after(delimiter, sample))
    else:
        records = _tab_records(lines, reading)
    return table_rows(_decodable(records, reading), reading, str(reading.path), is_sheet=False)


def _literal_records(lines: Iterator[_Line], delimiter: str) -> Iterator[RawRow]:
    for number, text in lines:
        yield RawRow(number, text.removesuffix("\n").split(delimiter))


def _tab_records(lines: Iterator[_Line], reading: Reading) -> Iterator[RawRow]:
    """Both ways of quoting agree up to the first quote, so the choice is made there, however late that is."""
    width = 0
    for number, text in lines:
        if '"' in text:
            break
        cells = text.removesuffix("\n").split("\t")
        width = len(cells) if text.strip() else width
        yield RawRow(number, cells)
    else:
        return
    ahead = [(number, text), *islice(lines, _QUOTING_SAMPLE_LINES)]
    if _quotes_enclose_cells([text for _, text in ahead], width, is_complete=len(ahead) <= _QUOTING_SAMPLE_LINES):
        reading.log_guess("taking double quotes to enclose cells (--quoted_cells false keeps them)")
        yield from _quoted_records(chain(ahead, lines), "\t", reading, skip_space=False)
    else:
        reading.log_guess("taking double quotes as ordinary text (--quoted_cells)")
        yield from _literal_records(chain(ahead, lines), "\t")


def _quoted_records(lines: Iterator[_Line], delimiter: str, reading: Reading, skip_space: bool) -> Iterator[RawRow]:
    source = _LineSource(lines)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=skip_space)
    while True:
        source.taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            _refuse_backslash_escapes(source.taken, delimiter, reading)
            reading.errors.add(
                Place(str(reading.path), source.taken[0][0]),
                "a double quote opens a cell and none closes it at the cell's end. "
                'Write a quote inside a cell as "", or pass --quoted_cells false if quotes are ordinary text',
            )
            # The open quote may have swallowed good rows.
            source.returned.extendleft(reversed(source.taken[1:]))
        else:
            yield RawRow(source.taken[0][0], cells)


def _refuse_backslash_escapes(record: list[_Line], delimiter: str, reading: Reading) -> None:
    """Spark escapes quotes with backslashes by default. Those cannot be told from backslashes in the text."""
    number, text = record[0]
    quoted_cell = rf'(^|{re.escape(delimiter)})"[^"]*\\"[^"]*\\"'
    if not reading.errors.skip_bad_rows and re.search(quoted_cell, text[:_SEARCHED_CHARACTERS]):
        raise UsageError(
            f'{reading.path}, line {number} writes a quote as \\", as Spark does, and CSV as "". '
            """Write the file again with .option("escape", '"'), or as Parquet."""
        )


class _LineSource:
    """The lines for `csv.reader`. It remembers those of the current record, so that they can be read again."""

    def __init__(self, lines: Iterator[_Line]) -> None:
        self._lines = lines
        self.taken: list[_Line] = []
        self.returned: deque[_Line] = deque()

    def __iter__(self) -> "_LineSource":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else next(self._lines)
        self.taken.append(line)
        return line[1]


def _decodable(records: Iterator[RawRow], reading: Reading) -> Iterator[RawRow]:
    for record in records:
        if any(map(is_undecodable, record.cells)):
            reading.errors.add(Place(str(reading.path), record.number), UNDECODABLE)
        else:
            yield record


def _find_delimiter(lines: Sequence[str], usual: str, reading: Reading) -> str:
    """The delimiter that shows the most known column names, and then the most even table."""
    tables = {delimiter: _cells(lines, delimiter) for delimiter in _DELIMITERS}
    scores = {delimiter: _score(table, reading.known) for delimiter, table in tables.items()}
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if usual in best and (max(scores.values()) == (0, 0) or all(tables[other] == tables[usual] for other in best)):
        return usual
    # Prose is full of commas and semicolons, but a tab on every line is no accident.
    if "\t" not in best and any(tables[other] != tables[best[0]] for other in best):
        raise UsageError(
            f"{reading.path} splits as evenly at {_DELIMITERS[best[0]]} as at {_DELIMITERS[best[1]]}. "
            f"Pass --delimiter '{best[0]}' or --delimiter '{best[1]}'."
        )
    chosen = "\t" if "\t" in best else best[0]
    if chosen != usual and any(len(cells) > 1 for cells in tables[chosen]):
        reading.log_guess(f"splitting cells at {_DELIMITERS[chosen]} (--delimiter)")
    return chosen


def _has_space_after(delimiter: str, lines: Sequence[str]) -> bool:
    """Whether the file was typed as `a, b, c`, so that the space belongs to the delimiter."""
    split = [line for line in lines if delimiter in line]
    return delimiter != "\t" and bool(split) and all(f"{delimiter} " in line for line in split)


def _quotes_enclose_cells(lines: Sequence[str], width: int, is_complete: bool) -> bool:
    """Whether tab-separated lines were written by CSV's rules (pandas, Excel), or with no quoting at all (GLUE).

    `lines` start at the first that has a quote. `width` is the number of cells in a row, or 0 if it is not yet known.
    """
    text = "".join(lines).removesuffix("\n") + "\n"
    cell = re.compile(r'("[^"]*(?:""[^"]*)*"|[^"\t\n]*)[\t\n]')
    width = width or text.partition("\n")[0].count("\t") + 1
    position = 0
    while match := cell.match(text, position):
        # Two unrelated quotes can pair up across rows that are each complete without them.
        if "\n" in match[1] and width > 1:
            start, end = text.rfind("\n", 0, position) + 1, text.index("\n", match.end() - 1)
            if all(line.count("\t") + 1 == width for line in text[start:end].split("\n")):
                return False
        position = match.end()
    ends_inside_a_cell = not is_complete and position > 0 and re.fullmatch(r'"[^"]*(?:""[^"]*)*', text[position:])
    return position == len(text) or bool(ends_inside_a_cell)


def _cells(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    is_literal = delimiter == "\t" and not _quotes_enclose_cells(lines, 0, is_complete=False)
    table = csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL, skipinitialspace=True
    )
    return [cells for cells in table if filled_width(cells)]


def _score(table: list[list[str]], known: frozenset[str]) -> tuple[int, float]:
    """The most known names in a row near the top, and the fraction of rows that are as wide as the table."""
    if not table:
        return 0, 0
    names = [known_names(cells, known) for cells in table[: MAX_TITLE_RECORDS + 1]]
    widths = [len(cells) for cells in table]
    width = statistics.mode(reversed(widths))
    if max(names) and (max(names) > 1 or names[0] or widths[names.index(1)] == width > 1):
        header = names.index(max(names))
        return max(names), statistics.fmean(other == widths[header] for other in widths[header:])
    # Lines of prose often have as many commas as each other, but not nearly always.
    below_title = widths[widths.index(width) :]
    share = below_title.count(width) / len(below_title)
    return 0, share if width > 1 and share > 0.7 and 2 * len(below_title) > len(widths) else 0
