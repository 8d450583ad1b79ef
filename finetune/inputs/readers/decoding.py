"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from engines.errors import UsageError
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_LONG, DataFile, Reading

UNDECODABLE = "the row has bytes that are not text in the file's encoding (--encoding names another)"

_CHUNK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
# chardet's candidates.
_CERTAIN = {"ascii": "utf-8", "utf-8": "utf-8", "utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}
_GUESSED = {"cp1252": "Windows-1252", "utf-16-le": "utf-16-le", "utf-16-be": "utf-16-be"}
_OTHER_SCRIPTS = ("gb18030", "big5hkscs", "cp932", "cp949", "cp874", "cp1251", "cp1253", "cp1255", "cp1256")
# A few accents score up to 0.02 as another script, and a few words in that script from 0.06.
_OTHER_SCRIPT_CONFIDENCE = 0.04
# Such runs are shortened, so that sparse accents fit in the sample; by 16 bytes at a time, so UTF-16 stays aligned.
_LONG_ASCII_RUN = re.compile(rb"([\0-\x7f]{16})(?:[\0-\x7f]{16})+(?=[\0-\x7f]{8})")
# Up to this fraction of Windows-1252's non-ASCII text may be valid UTF-8 by chance.
_UTF8_BY_CHANCE = 0.05
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def open_bytes(path: DataFile) -> Iterator[Any]:
    """The file's bytes, decompressed if its first bytes say so."""
    try:
        with path.open("rb") as file, _decompressed(file) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
        raise UsageError(f"{path} cannot be read: {cause}.") from error


@contextmanager
def seekable(path: DataFile) -> Iterator[Any]:
    """As `open_bytes`, for the formats that keep their index at the end."""
    with open_bytes(path) as stream:
        if isinstance(stream, io.BufferedReader):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _decompressed(file: io.BufferedReader) -> Any:
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.open(file)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return file


def text_chunks(reading: Reading) -> Iterator[str]:
    """The file's text in large chunks, with no byte-order mark and with every line ending in "\\n".

    Bytes that cannot be decoded become lone surrogates, so that `is_undecodable` can find the row that has them.
    """
    path = reading.path
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(path) as stream:
        try:
            for index, text in enumerate(_decoded(stream, reading)):
                if text := line_ends.decode(text if index else text.removeprefix("\ufeff")):
                    yield text
        except UnicodeError as error:
            raise UsageError(f"{path} is truncated, or in another encoding ({error}). Pass --encoding.") from error
    if text := line_ends.decode("", final=True):
        yield text


def lines_of(chunks: Iterable[str], path: DataFile) -> Iterator[str]:
    """Split at "\\n" only, and keep it. `str.splitlines` would also split at characters that are text."""
    rest, count = "", 0
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        if len(lines[0] if lines else rest) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path}, line {count + 1}: {TOO_LONG}. Split it, or check the file's format.")
        count += len(lines)
        for line in lines:
            yield line + "\n"
    if rest:
        yield rest


def is_undecodable(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def _decoded(stream: Any, reading: Reading) -> Iterator[str]:
    encoding, chunk = reading.options.encoding, stream.read(_CHUNK_BYTES)
    if encoding is None:
        # Detection needs a byte that tells encodings apart, and the first may come gigabytes into a file.
        while chunk.isascii() and b"\0" not in chunk:
            if not chunk:
                return
            yield chunk.decode("ascii")
            chunk = stream.read(_CHUNK_BYTES)
        # That byte may be the chunk's last.
        chunk += stream.read(_CHUNK_BYTES)
        encoding = _detect_encoding(chunk, reading)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    while chunk:
        if encoding == "cp1252" and reading.options.encoding is None and _utf8_fraction(chunk) > _UTF8_BY_CHANCE:
            raise UsageError(
                f"{reading.path} mixes UTF-8 with another encoding. Pass --encoding utf-8 to find the rows that differ."
            )
        yield decoder.decode(chunk)
        chunk = stream.read(_CHUNK_BYTES)
    yield decoder.decode(b"", final=True)


def _detect_encoding(chunk: bytes, reading: Reading) -> str:
    import chardet

    guess = chardet.detect(
        _LONG_ASCII_RUN.sub(rb"\1", chunk),
        max_bytes=_SAMPLE_BYTES,
        include_encodings=(*_CERTAIN, *_GUESSED, *_OTHER_SCRIPTS),
        no_match_encoding=None,
        compat_names=False,
    )
    encoding = guess["encoding"]
    if encoding in _OTHER_SCRIPTS and guess["confidence"] < _OTHER_SCRIPT_CONFIDENCE:
        encoding = "cp1252"
    if encoding in _CERTAIN:
        return _CERTAIN[encoding]
    # To chardet, one damaged byte rules out UTF-8. That byte's row is bad, and all the others are still UTF-8.
    if encoding not in ("utf-16-le", "utf-16-be") and _utf8_fraction(chunk) >= 0.5:
        return "utf-8"
    if encoding is None:
        raise UsageError(f"{reading.path} is not a text file in a known encoding. Pass --file_format or --encoding.")
    if encoding not in _GUESSED:
        raise UsageError(
            f"{reading.path} is not UTF-8, and does not look like Windows-1252. Save it as UTF-8, or pass --encoding: "
            "gb18030 for Chinese, cp932 for Japanese, cp949 for Korean, cp1251 for Cyrillic."
        )
    reading.log_guess(f"not UTF-8, so reading it as {_GUESSED[encoding]} (--encoding names another)")
    return encoding


def _utf8_fraction(chunk: bytes) -> float:
    """The fraction of the non-ASCII characters that are valid UTF-8, counting each invalid byte as a character."""
    ascii_only, valid = len(chunk.decode("ascii", "ignore")), len(chunk.decode("utf-8", "ignore"))
    return (valid - ascii_only) / max(len(chunk.decode("utf-8", "surrogateescape")) - ascii_only, 1)
