"""From the files, folders and globs on a command line to a list of files."""

import difflib
import functools
import glob
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from engines.errors import UsageError
from engines.system.urls import is_url, without_credentials
from finetune.inputs.readers.dataset_folders import MARKER, refuse_delta_table, without_auxiliary_files
from finetune.inputs.readers.formats import format_by_name
from finetune.inputs.rows import counted

logger = logging.getLogger(__name__)

PathT = TypeVar("PathT", bound=PurePath)

# Files that describe the data beside them.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt))?|(class|classes)\.txt|(state|dataset_(info|infos|dict))\.json", re.I
)
# What editors, Excel, archivers and Jupyter leave behind.
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def resolve(patterns: Sequence[str], *, flag: str, any_suffix: bool = False, conll: bool = False) -> tuple[Path, ...]:
    """The files in the order given; within a folder or a glob, by name, with `part-2` before `part-10`."""
    return tuple(resolve_entries(patterns, flag=flag, any_suffix=any_suffix, conll=conll))


def resolve_entries(
    patterns: Sequence[str], *, flag: str, any_suffix: bool = False, conll: bool = False
) -> dict[Path, str]:
    """The same files, each with the first of the patterns that names it."""
    files: dict[str, tuple[Path, str]] = {}
    # A corpus may have 100,000 files in a few folders.
    real_folder = functools.cache(os.path.realpath)
    for pattern in patterns:
        for path in _expand(pattern, flag, any_suffix, conll):
            folder, name = os.path.split(path)
            real = os.path.realpath(path) if path.is_symlink() else f"{real_folder(folder).rstrip('/')}/{name}"
            if real in files:
                logger.warning("%s names %s twice; it is read once.", flag, path)
            files.setdefault(real, (path, pattern))
    entries = dict(files.values())
    return {path: entries[path] for path in without_auxiliary_files(list(entries))}


def _expand(pattern: str, flag: str, any_suffix: bool, conll: bool) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if pattern and path.is_dir():
        return _data_files(path, flag, any_suffix, conll)
    if pattern and path.exists():
        raise UsageError(f"{flag} {pattern} is a pipe or a device, which cannot be read twice. Save it to a file.")
    # Path.glob takes no absolute pattern.
    matches = in_natural_order(map(Path, glob.glob(str(path), recursive=True))) if pattern else []  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return files
    if matches:
        return [file for folder in matches for file in _data_files(folder, flag, any_suffix, conll)]
    if is_url(pattern):
        streaming = " `finetune clm --streaming` trains on URLs." if flag == "--train_file" else ""
        raise UsageError(
            f"{flag} {without_credentials(pattern)}: no such file. Download it first, or name a Hub dataset with "
            f"--dataset_name.{streaming}"
        )
    raise UsageError(f"{flag} {pattern}: no such file.{_suggestion(path)}")


def _data_files(folder: Path, flag: str, any_suffix: bool, conll: bool) -> list[Path]:
    refuse_delta_table(folder, flag)
    return data_files_among((path for path in folder.rglob("*") if not path.is_dir()), folder, flag, any_suffix, conll)


def data_files_among(
    paths: Iterable[PathT], folder: PurePath, flag: str, any_suffix: bool, conll: bool = False
) -> list[PathT]:
    """Those of all the files in a folder that hold data. Without `conll`, CoNLL files do only if no others do."""
    files: list[PathT] = []
    ignored: list[PathT] = []
    for path in in_natural_order(paths):
        parts = path.parts[len(folder.parts) :]
        if any(part.startswith(_HIDDEN_PREFIXES) or MARKER.fullmatch(part) for part in parts):
            continue
        is_data = (any_suffix or format_by_name(path)) and not _NOT_DATA.fullmatch(path.name)
        if is_data:
            files.append(path)
        else:
            ignored.append(path)
    if not files:
        raise UsageError(f"{flag} {folder}: the folder has no data files. If they have no suffix, pass --file_format.")
    if not (any_suffix or conll) and (others := [path for path in files if format_by_name(path) != "conll"]):
        files, ignored = others, ignored + [path for path in files if format_by_name(path) == "conll"]
    _refuse_mixed_splits(files, folder, flag)
    if ignored:
        names = ", ".join(path.name for path in ignored[:5])
        logger.info("%s: ignoring %s that hold no data: %s.", folder, counted(len(ignored), "file"), names)
    return files


def _refuse_mixed_splits(files: Sequence[PurePath], folder: PurePath, flag: str) -> None:
    """A folder with train.csv and test.csv in it would train on the test set.

    So would data/train-0.parquet with data/test-0.parquet: the paths are the same up to the word for the split.
    """
    by_start: dict[str, dict[str, PurePath]] = {}
    for path in files:
        name = "/".join(path.parts[len(folder.parts) :]).lower()
        for word in re.finditer("[a-z]+", name):
            if word[0] in _SPLIT_WORDS:
                by_start.setdefault(name[: word.start()], {}).setdefault(_SPLIT_WORDS[word[0]], path)
    for by_split in by_start.values():
        if "train" in by_split and len(by_split) > 1:
            first, second, *_ = by_split.values()
            raise UsageError(
                f"{flag} {folder}: the folder holds several splits ({first} and {second}). "
                f"Name the files or use a glob, or pass --dataset_name {folder}."
            )


def in_natural_order(paths: Iterable[PathT]) -> list[PathT]:
    def key(path: PurePath) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path.as_posix())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.as_posix()

    return sorted(paths, key=key)


def _suggestion(path: Path) -> str:
    neighbours = [neighbour.name for neighbour in path.parent.glob("*")]
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    return f" Did you mean {path.parent / close[0]}?" if close else ""
