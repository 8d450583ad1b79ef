"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import operator
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from finetune.inputs.readers.reading import MAX_ROW_CHARACTERS, TOO_LONG, Reading

UNDECODABLE = "the row has bytes that are not text in the file's encoding (--encoding names another)"

_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it must come first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's bytes, decompressed if its first bytes say so."""
    try:
        with path.open("rb") as file, _decompressed(file) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UsageError(f"{path} cannot be read: {cause}.") from error


@contextmanager
def seekable(path: Path) -> Iterator[Any]:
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
    """The file's text in large pieces, with no byte-order mark and with every line ending in "\\n".

    Bytes that cannot be decoded become lone surrogates, so that `is_undecodable` can blame their row alone.
    """
    path = reading.path
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(path) as stream:
        try:
            for index, text in enumerate(_decoded(stream, reading)):
                if text := line_ends.decode(text if index else text.removeprefix("\ufeff")):
                    yield text
        except UnicodeError as error:
            raise UsageError(f"{path} is cut short, or in another encoding ({error}). Pass --encoding.") from error
    if text := line_ends.decode("", final=True):
        yield text


def lines_of(chunks: Iterable[str], path: Path) -> Iterator[str]:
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
    chunk = stream.read(_CHUNK_BYTES)
    stated = reading.options.encoding or _wide_or_marked_encoding(chunk, reading)
    # ASCII reads the same in all that remain, so the guess can wait for a byte that tells them apart.
    while stated is None and chunk and chunk.isascii():
        yield chunk.decode("ascii")
        chunk = stream.read(_CHUNK_BYTES)
    if stated is None:
        chunk += stream.read(_CHUNK_BYTES)
    encoding = stated or _narrow_encoding(chunk, reading)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    while chunk:
        if stated is None and encoding != "utf-8" and operator.gt(*_utf8_counts(chunk)):
            raise UsageError(
                f"{reading.path} mixes UTF-8 with another encoding. Pass --encoding utf-8 to find the rows that differ."
            )
        yield decoder.decode(chunk)
        chunk = stream.read(_CHUNK_BYTES)
    yield decoder.decode(b"", final=True)


def _utf8_counts(sample: bytes) -> tuple[int, int]:
    """Beyond ASCII, how many characters are valid UTF-8, and how many bytes are not."""
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < _CHUNK_BYTES)
    invalid = len(_SURROGATE.findall(text))
    return len(text) - len(text.encode("ascii", "ignore")) - invalid, invalid


def _wide_or_marked_encoding(head: bytes, reading: Reading) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # In UTF-16, every other byte of ASCII text is zero.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 50, 4 * min(even, odd), 2):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        reading.log_guess(f"reading it as {encoding} (--encoding names another)")
        return encoding
    if even + odd > max(len(head) / 50, 2):
        raise UsageError(f"{reading.path} is not a text file. Pass --file_format or --encoding to say what it is.")
    return None


def _narrow_encoding(sample: bytes, reading: Reading) -> str:
    valid, invalid = _utf8_counts(sample)
    if invalid <= valid:
        return "utf-8"
    # Western text has its accents one or two at a time among ASCII letters; other scripts come in runs.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    is_western = 2 * sum(run for run in runs if run > 2) < sum(runs)
    if is_western and 20 * valid < invalid and not is_undecodable(sample.decode("cp1252", "surrogateescape")):
        reading.log_guess("not UTF-8, so reading it as Windows-1252 (--encoding names another)")
        return "cp1252"
    raise UsageError(
        f"{reading.path} is not UTF-8, and does not look like Windows-1252. Save it as UTF-8, or pass --encoding: "
        "gb18030 for Chinese, cp932 for Japanese, cp949 for Korean, cp1251 for Cyrillic."
    )
