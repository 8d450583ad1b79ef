"""A plain-text file, a line at a time."""

from collections.abc import Iterable, Iterator

from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, text_chunks
from finetune.inputs.readers.reading import Reading
from finetune.inputs.rows import Place, Row

# Some corpora are one endless line. It is handed over in pieces of about this size.
PIECE_CHARACTERS = 1_000_000


def read_plain_text(reading: Reading) -> Iterator[Row]:
    """Rows whose `text`, joined, is the whole file. All but the last are marked as continuing."""
    source, number = str(reading.path), 1
    held: Row | None = None
    for piece in _pieces(text_chunks(reading)):
        place = Place(source, number)
        number += piece.endswith("\n")
        if is_undecodable(piece):
            reading.faults.add(place, UNDECODABLE)
            continue
        if held is not None:
            yield held
        held = Row({"text": piece}, place, continues=True)
    if held is not None:
        yield held._replace(continues=False)


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            yield line + "\n"
        while len(rest) > PIECE_CHARACTERS:
            # Tokenizers attach a space to the word after it, so a cut before a space splits no token.
            space = rest.rfind(" ", 1, PIECE_CHARACTERS)
            cut = space if space > 0 else PIECE_CHARACTERS
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
