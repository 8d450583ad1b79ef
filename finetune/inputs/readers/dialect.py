"""How a delimited file is punctuated: what parts its cells, and whether quotes enclose them."""

import csv
import re
import statistics
from collections.abc import Sequence

from engines.errors import UsageError
from finetune.inputs.readers.header import MAX_TITLE_RECORDS, filled_width, known_names
from finetune.inputs.readers.reading import Reading

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}


def find_delimiter(lines: Sequence[str], usual: str, reading: Reading) -> str:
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
        reading.say(f"splitting cells at {_DELIMITERS[chosen]} (--delimiter)")
    return chosen


def has_space_after(delimiter: str, lines: Sequence[str]) -> bool:
    """Whether the file was typed as `a, b, c`, so that the space belongs to the delimiter."""
    split = [line for line in lines if delimiter in line]
    return delimiter != "\t" and bool(split) and all(f"{delimiter} " in line for line in split)


def quotes_enclose_cells(lines: Sequence[str], width: int, is_whole: bool) -> bool:
    """Whether tab-separated lines were written by CSV's rules (pandas, Excel), or with no quoting at all (GLUE).

    `lines` start at the first that has a quote. `width` is the number of cells in a row, or 0 if it is not yet known.
    """
    text = "".join(lines).removesuffix("\n") + "\n"
    cell = re.compile(r'("[^"]*(?:""[^"]*)*"|[^"\t\n]*)[\t\n]')
    width = width or text.partition("\n")[0].count("\t") + 1
    position = 0
    while match := cell.match(text, position):
        # Two stray quotes can pair up across rows that are each complete without them.
        if "\n" in match[1] and width > 1:
            start, end = text.rfind("\n", 0, position) + 1, text.index("\n", match.end() - 1)
            if all(line.count("\t") + 1 == width for line in text[start:end].split("\n")):
                return False
        position = match.end()
    is_cut_inside_a_cell = not is_whole and position > 0 and re.fullmatch(r'"[^"]*(?:""[^"]*)*', text[position:])
    return position == len(text) or bool(is_cut_inside_a_cell)


def _cells(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    is_literal = delimiter == "\t" and not quotes_enclose_cells(lines, 0, is_whole=False)
    table = csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL, skipinitialspace=True
    )
    return [cells for cells in table if filled_width(cells)]


def _score(table: list[list[str]], known: frozenset[str]) -> tuple[int, float]:
    """The most known names in a row near the top, and the share of rows that are as wide as the table."""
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
