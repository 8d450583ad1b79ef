"""CoNLL files: a line for each word, with its tags in further columns, and a blank line after each sentence."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from engines.errors import UsageError
from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, lines_of, text_chunks
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_LONG, Reading, column_keys
from finetune.inputs.rows import Place, Row, column_key, counted

_WORDS = "tokens"
_SAMPLE_LINES = 2000
_USUAL_SHARE = 0.8
_DOCUMENT_START = "-DOCSTART-"
_ENTITY_TAG = re.compile(r"O|[BIESLUM]-\S+", re.I)
_COMMENT = re.compile(r"#([\s#]|$|(begin|end) document|.*=)")
_QUOTED = re.compile(r'".*"')
_NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")
_CONLL_2003 = (_WORDS, "pos_tags", "chunk_tags", "ner_tags")
_CONLL_U = ("id", _WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_TITLES = ("token", "tokens", "word", "words", "text", "form")
_TAG_TITLE = re.compile(r"(\w+_)?(tags?|labels?|ner|pos)")

_Line = tuple[int, str]


def looks_like_conll(text: str) -> bool:
    """Whether the start of a file has a word and its tags on nearly every line."""
    lines = text.splitlines()[:_SAMPLE_LINES]
    table = _word_lines(lines)
    if not table or (width := statistics.mode(map(len, table))) < 2:
        return False
    # A table of texts has spaces in a cell, and one of lists has brackets.
    even = [cells for cells in table if len(cells) == width and " " not in cells[0] + cells[-1] and cells[-1][0] != "["]
    if len(even) < _USUAL_SHARE * len(table):
        return False
    has_sentences = any(not line.strip() for line in text.strip().splitlines()[:_SAMPLE_LINES])
    # Short lines of prose may all have as many words, but do not keep ending in the same few.
    repeats_tags = "\t" in text or 2 * len({cells[-1] for cells in even}) <= len(even)
    return any(map(_holds_entity_tags, zip(*even, strict=True))) or (has_sentences and repeats_tags)


def read_conll(reading: Reading) -> Iterator[Row]:
    """A row for each sentence, with a list for each column. Its place is the line of its first word."""
    lines: Iterator[_Line] = enumerate(lines_of(text_chunks(reading), reading.path), 1)
    if (delimiter := reading.options.delimiter or " ") not in " \t":
        lines = ((number, _with_tabs(text, delimiter)) for number, text in lines)
    head, words = _without_titles(list(islice(lines, _SAMPLE_LINES)), reading)
    sample = [text for _, text in head]
    if table := _word_lines(sample) or [_cells(text) for text in sample if text.startswith("#")]:
        yield from _Sentences(reading, table, words).rows(chain(head, lines))


class _Sentences:
    """Reads one file, whose columns it learns from `table`, the cells of its first words."""

    def __init__(self, reading: Reading, table: Sequence[list[str]], words: int | None) -> None:
        self._reading, self._source = reading, str(reading.path)
        self._width = statistics.mode(map(len, table))
        columns = list(zip(*(cells for cells in table if len(cells) == self._width), strict=True))
        self._names = _column_names(columns, words, reading)
        self._tags = set(columns[-1])

    def rows(self, lines: Iterable[_Line]) -> Iterator[Row]:
        words: list[_Line] = []
        size = 0
        for number, text in chain(lines, [(0, "")]):
            if not text.strip() or text.startswith(_DOCUMENT_START):
                if words and (row := self._row(words)):
                    yield row
                words, size = [], 0
            elif words or not self._is_comment(text):
                words.append((number, text))
                size += len(text)
                if size > MAX_ROW_CHARACTERS:
                    place = Place(self._source, words[0][0])
                    raise UsageError(f"{place}: {TOO_LONG}. Put a blank line after each sentence.")

    def _is_comment(self, text: str) -> bool:
        """Comments stand before a sentence, where # may also be its first word, and then has a tag."""
        if not _COMMENT.match(text):
            return False
        *_, last = cells = _cells(text)
        is_tagged = self._width == 1 or "\t" in text or last in self._tags or _ENTITY_TAG.fullmatch(last)
        return len(cells) != self._width or not is_tagged

    def _row(self, words: Sequence[_Line]) -> Row | None:
        table = []
        for number, text in words:
            cells = _cells(text)
            if is_undecodable(text) or len(cells) != self._width:
                uneven = f"the line has {counted(len(cells), 'column')}, and the file's others have {self._width}"
                self._reading.errors.add(Place(self._source, number), UNDECODABLE if is_undecodable(text) else uneven)
                return None
            # In CoNLL-U, 1-2 is a contraction whose two words follow, and 1.1 is a word that the text leaves out.
            if self._names != _CONLL_U or cells[0].isdecimal():
                table.append(cells)
        columns = map(list, zip(*table, strict=True))
        return Row(dict(zip(self._names, columns, strict=False)), Place(self._source, words[0][0]))


def _cells(text: str) -> list[str]:
    """Between tabs, a word may hold spaces. Only ASCII spaces separate columns: any other may be a word."""
    text = text.rstrip(" \t\n")
    if "\t" not in text:
        return list(filter(None, text.split(" ")))
    cells = [cell.strip(" ") for cell in text.split("\t")]
    # A quote is a word like any other, unless the tag is in quotes too.
    return [cell[1:-1].replace('""', '"') for cell in cells] if all(map(_QUOTED.fullmatch, cells)) else cells


def _with_tabs(text: str, delimiter: str) -> str:
    """A line with many more characters than a word and its tags is left as it is, to be reported."""
    if len(text) > csv.field_size_limit():
        return text
    return "\t".join(next(csv.reader([text.rstrip("\n")], delimiter=delimiter)))


def _word_lines(lines: Iterable[str]) -> list[list[str]]:
    return [_cells(text) for text in lines if text.strip() and not text.startswith(("#", _DOCUMENT_START))]


def _without_titles(head: list[_Line], reading: Reading) -> tuple[list[_Line], int | None]:
    """A file from a spreadsheet may start with its columns' names. If so, also return which one has the words."""
    first = next((index for index, (_, text) in enumerate(head) if text.strip()), None)
    if first is None or reading.options.header_row == 0:
        return head, None
    titles = list(map(column_key, _cells(head[first][1])))
    words = [index for index, title in enumerate(titles) if title in _WORD_TITLES]
    if not words or not _TAG_TITLE.fullmatch(titles[-1]):
        return head, None
    reading.log_guess(f"taking line {head[first][0]} for the columns' titles (--header_row 0 reads it as a word)")
    return head[first + 1 :], words[-1]


def _column_names(columns: Sequence[Sequence[str]], words: int | None, reading: Reading) -> tuple[str, ...]:
    if given := reading.options.column_names:
        if len(given) != len(columns):
            raise UsageError(
                f"{reading.path} has {counted(len(columns), 'column')}, but --column_names gives {len(given)} names."
            )
        return tuple(column_keys(given, reading.known, reading.path))
    is_numbered = len(columns) > 2 and columns[0][0] in ("0", "1", "1-2") and all(map(_NUMBER.fullmatch, columns[0]))
    if is_numbered and len(columns) == len(_CONLL_U):
        return _CONLL_U
    if len(columns) == 2 and _holds_entity_tags(columns[0]) and not _holds_entity_tags(columns[1]):
        return "ner_tags", _WORDS
    if words is None or words >= len(columns):
        words = int(is_numbered)
    others = range(words + 1, len(columns))
    tagged = [index for index in others if _holds_entity_tags(columns[index])]
    # After a number, GermEval has the entities and then those that are nested in them.
    tags = (tagged[0] if is_numbered else tagged[-1]) if tagged else len(columns) - 1
    if len(columns) > 2:
        reading.log_guess(f"taking column {words + 1} for the words and {tags + 1} for their tags (--column_names)")
    if words == 0 and len(columns) == len(_CONLL_2003) == tags + 1:
        return _CONLL_2003
    named = {tags: "ner_tags" if tagged else "tags", words: _WORDS}
    return tuple(named.get(index, f"column_{index + 1}") for index in range(len(columns)))


def _holds_entity_tags(column: Sequence[str]) -> bool:
    return sum(_ENTITY_TAG.fullmatch(cell) is not None for cell in column) > len(column) / 2
