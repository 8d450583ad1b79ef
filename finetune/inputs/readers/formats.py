"""Which format a file is in: by its first bytes if they are conclusive, else by its name."""

import json
import re
from pathlib import PurePath

from engines.errors import UsageError
from finetune.inputs.options import FileFormat
from finetune.inputs.readers.conll import looks_like_conll
from finetune.inputs.readers.decoding import open_bytes
from finetune.inputs.readers.reading import DataFile
from finetune.inputs.rows import column_key

_SUFFIXES: dict[str, FileFormat] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".raw", ".md"), "text"),
    **dict.fromkeys((".conll", ".conllu", ".conll03", ".conllx", ".iob", ".iob2", ".bio", ".bmes"), "conll"),
    ".csv": "csv",
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_SIGNATURES: dict[bytes, FileFormat] = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ZIP = b"PK\x03\x04"
_UNREADABLE = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "is an .xls or a password-protected workbook. Save it as plain .xlsx or CSV",
    b"%PDF-": "is a PDF. Extract its text first",
    _ZIP: "is a zip archive. Unpack it first, or pass --file_format xlsx if it is a workbook",
}
_HEAD_BYTES = 1 << 16
_USUAL_NAMES = frozenset(
    ("text", "messages", "prompt", "completion", "instruction", "input", "output", "question", "answer", "response")
)
_MAX_WORDS_IN_A_NAME = 3


def format_by_name(path: PurePath | DataFile) -> FileFormat | None:
    name = path if isinstance(path, PurePath) else PurePath(path.name)
    if name.suffix.lower() in _COMPRESSION_SUFFIXES:
        name = name.with_suffix("")
    return _SUFFIXES.get(name.suffix.lower())


def format_of(path: DataFile, encoding: str | None) -> FileFormat:
    head, named = _head_of(path), format_by_name(path)
    if named == "xlsx" and head.startswith(_ZIP):
        return named
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    for signature, cause in _UNREADABLE.items():
        if head.startswith(signature):
            raise UsageError(f"{path} {cause}.")
    # Training on the keys and delimiters of rows that were saved as .txt, as Excel saves them, would go unnoticed.
    if named in (None, "text", "conll") and (kind_of_rows := _rows_in(head, encoding)):
        return kind_of_rows
    if named is None and is_conll(path, encoding):
        return "conll"
    if named is None:
        raise UsageError(f"{path}: its format cannot be told from its name. Pass --file_format, such as text or csv.")
    return named


def is_conll(path: DataFile, encoding: str | None) -> bool:
    return looks_like_conll(_decoded(_head_of(path), encoding))


def _head_of(path: DataFile) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(_HEAD_BYTES)


def _decoded(head: bytes, encoding: str | None) -> str:
    return head.decode(encoding or json.detect_encoding(head), "replace").lstrip("\ufeff")


def _rows_in(head: bytes, encoding: str | None) -> FileFormat | None:
    """The format of a text that starts with a JSON object or with a table's header."""
    text = _decoded(head, encoding)
    if "".join(text[:200].split()).startswith(('{"', '[{"')):
        return "json"
    first_line = re.split("[\r\n]", text.lstrip("\r\n"), maxsplit=1)[0]
    for delimiter in "\t,;":
        cells = [column_key(cell.strip('" ')) for cell in first_line.split(delimiter)]
        # Prose has commas, so there one usual name could be chance.
        is_named = len(_USUAL_NAMES.intersection(cells)) >= (1 if delimiter == "\t" else 2)
        if is_named and len(cells) > 1 and all(cell.count("_") < _MAX_WORDS_IN_A_NAME for cell in cells):
            return "tsv" if delimiter == "\t" else "csv"
    return None
