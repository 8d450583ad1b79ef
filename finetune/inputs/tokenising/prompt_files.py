"""Files of prompts to generate from: text with one on each line, or rows in any format that training takes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.formats import format_of
from finetune.inputs.rows import Row, RowErrors

LINE_COLUMN = "prompt"
"""The column that holds a text file's line."""


class Prompt(NamedTuple):
    ids: list[int]
    fields: Mapping[str, Any]
    """The row that it came from."""


def prompts_in(
    split: FileSplit, columns: Collection[str], ids_of: Callable[[Mapping[str, Any]], list[int]], *, skip_bad_rows: bool
) -> list[Prompt]:
    """`ids_of` tokenises a row's fields, of which it knows `columns`, or raises BadRow."""
    errors, prompts = RowErrors(skip_bad_rows), []
    for row in _rows(split, errors, set(columns)):
        try:
            prompts.append(Prompt(ids_of(row.fields), row.as_written))
        except BadRow as error:
            errors.add(row.place, str(error))
        else:
            errors.add_good(row.place)
    errors.finish()
    if not prompts:
        raise UsageError(f"{split.name} has no prompts.")
    return prompts


def _rows(split: FileSplit, errors: RowErrors, known: set[str]) -> Iterator[Row]:
    """A text file's lines come with their line ends, and blank lines are ignored."""
    for path in split.files:
        is_text = (split.options.file_format or format_of(path, split.options.encoding)) == "text"
        for row in FileSplit((path,), split.options).rows(errors, known_columns=known):
            if not is_text:
                yield row
            elif row.fields["text"].strip():
                yield Row({LINE_COLUMN: row.fields["text"].removesuffix("\n")}, row.place)
