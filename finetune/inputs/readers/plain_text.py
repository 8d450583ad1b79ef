"""A plain-text file, a line at a time."""

from collections.abc import Iterable, Iterator

from finetune.inputs.readers.decoding import UNDECODABLE, is_undecodable, text_chunks
from finetune.inputs.readers.reading import Reading
from finetune.inputs.rows import Place, Row

# Some corpora are one enormous line. It is yielded in pieces of about this size.
PIECE_CHARACTERS = 1_000_000


def read_plain_text(reading: Reading) -> Iterator[Row]:
    """Rows whose `text`, joined, is the whole file. All but the last are marked as continuing."""
    source, number = str(reading.path), 1
    previous: Row | None = None
    for piece in _pieces(text_chunks(reading)):
        place = Place(source, number)
        if piece.endswith("\n"):
            number += 1
        if is_undecodable(piece):
            reading.errors.add(place, UNDECODABLE)
            continue
        if previous is not None:
            yield previous
        previous = Row({"text": piece}, place, continues=True)
    if previous is not None:
        yield previous._replace(continues=False)


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            yield line + "\n"
        while len(rest) > PIECE_CHARACTERS:
            # Tokenizers attach a space to the word after it, so a break before a space splits no token.
            space = rest.rfind(" ", 1, PIECE_CHARACTERS)
            end = space if space > 0 else PIECE_CHARACTERS
            yield rest[:end]
            rest = rest[end:]
    if rest:
        yield rest
