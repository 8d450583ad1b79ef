"""The images in a folder, and the splits in `--data_dir`."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from engines.errors import UsageError
from finetune.inputs.images.decoding import has_image_suffix
from finetune.inputs.options import SplitName
from finetune.inputs.readers.formats import format_by_name
from finetune.inputs.rows import Notices, Place, counted

_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "@eaDir")
_SPLIT_NAMES: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NAMES_SHOWN = 5


class ListedImage(NamedTuple):
    """An image that has not been opened yet. `place` is its line in a list file, if it comes from one."""

    path: str
    label: str
    place: Place | None = None


def splits_in(data_dir: Path) -> dict[SplitName, Path]:
    """Each split's list file, or else its folder. Empty if `data_dir` is not divided into splits."""
    entries = sorted(_visible(data_dir), key=lambda path: (path.is_dir(), path.name))
    found: dict[SplitName, Path] = {}
    for path in entries:
        split = _SPLIT_NAMES.get((path.name if path.is_dir() else path.name.partition(".")[0]).lower())
        if split is None or not (path.is_dir() or format_by_name(path) not in (None, "conll")):
            continue
        if found.setdefault(split, path) != path and found[split].is_dir() == path.is_dir():
            raise UsageError(f"{found[split]} and {path} could both be the {split} set. Remove or rename one.")
    # Beside other folders and with no "train", a folder called "valid" or "test" is a class like the others.
    has_other_folders = any(path.is_dir() and path.name.lower() not in _SPLIT_NAMES for path in entries)
    if has_other_folders and "train" not in found:
        return {split: path for split, path in found.items() if not path.is_dir()}
    return found


def in_class_folders(folder: Path, notices: Notices) -> list[ListedImage]:
    """One image from each class in turn, so that the first N are a fair sample. Empty if there are no classes."""
    entries = _visible(folder)
    ignored = [str(path) for path in entries if not path.is_dir()]
    by_class = {path.name: list(_images(path, ignored)) for path in entries if path.is_dir()}
    if not any(by_class.values()):
        return []
    if empty := [name for name, paths in by_class.items() if not paths]:
        notices.warning(f"{folder}: ignoring {counted(len(empty), 'folder')} with no images: {_first_names(empty)}.")
    if loose := [path for path in ignored if has_image_suffix(path)]:
        notices.warning(f"{folder}: ignoring {counted(len(loose), 'image')} in no class folder: {_first_names(loose)}.")
    _log_ignored([path for path in ignored if not has_image_suffix(path)], folder, notices)
    classes = ([ListedImage(path, name) for path in paths] for name, paths in by_class.items())
    return [listed for turn in itertools.zip_longest(*classes) for listed in turn if listed is not None]


def images_under(folder: Path, notices: Notices) -> list[str]:
    """The images at any depth, sorted by name."""
    ignored: list[str] = []
    paths = list(_images(folder, ignored))
    _log_ignored(ignored, folder, notices)
    return paths


def _images(folder: Path, ignored: list[str], above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Links are followed, since subsets are often made of them; `above` guards against cycles."""
    real = folder.resolve()
    if real in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images(Path(entry.path), ignored, above | {real})
        elif has_image_suffix(entry.name):
            yield entry.path
        else:
            ignored.append(entry.path)


def _visible(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder)]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not e.name.startswith(_HIDDEN_PREFIXES)), key=lambda e: e.name)
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from error


def _log_ignored(ignored: list[str], folder: Path, notices: Notices) -> None:
    if ignored:
        notices.info(
            f"{folder}: ignoring {counted(len(ignored), 'file')} with no image suffix: {_first_names(ignored)}."
        )


def _first_names(paths: list[str]) -> str:
    names = [Path(path).name for path in paths[:_NAMES_SHOWN]]
    if len(paths) > _NAMES_SHOWN:
        names.append("...")
    return ", ".join(names)
