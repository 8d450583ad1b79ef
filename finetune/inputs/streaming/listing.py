"""From the files, URLs or Hub dataset that a user names to the files of a stream. None of them is opened."""

import functools
import glob
import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from engines.errors import UsageError
from engines.system.urls import HIDDEN, has_hidden_credentials, is_url, without_credentials
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import paths
from finetune.inputs.readers.dataset_folders import DELTA_LOG, MARKER, delta_table_error
from finetune.inputs.readers.hub import training_files
from finetune.inputs.streaming import connections
from finetune.inputs.streaming.files import ListedFile, ShardFile, cause_of
from finetune.inputs.streaming.shared import nonzero_hash, shared_integers

logger = logging.getLogger(__name__)

_FLAG = "--train_file"
_RANGE = re.compile(r"\{([0-9]{1,12})\.\.([0-9]{1,12})\}")
_MAX_NAMES = 1_000_000
_HTTP = ("http://", "https://")


@dataclass(frozen=True)
class Listing:
    files: Sequence[ShardFile]
    lines_are_rows: bool = False
    """`datasets` makes a row of each line of a text file, where `--train_file` takes the file for one document."""

    def local_paths(self) -> Iterator[Path]:
        return (Path(str(file)) for file in self.files if not is_url(str(file)))


def list_files(options: DataOptions, cache_dir: str | None) -> Listing:
    """The training files of one source, in the order given. Within a folder or a glob, they are ordered by name."""
    if not options.train_file:
        locations, lines_are_rows = training_files(options, cache_dir)
        with _as_usage_error(f"--dataset_name {options.dataset_name[0]}"):
            return Listing(_shard_files(list(_named_files(locations))), lines_are_rows)
    found: dict[str, ListedFile] = {}
    any_suffix = bool(options.file_format)
    local = [name for entry in options.train_file if not is_url(entry) for name in _local_names(entry)]
    for path in paths.resolve(local, flag=_FLAG, any_suffix=any_suffix):
        found[str(path)] = _local_file(path)
    for entry in filter(is_url, options.train_file):
        count = len(found)
        with _as_usage_error(f"{_FLAG} {without_credentials(entry)}"):
            remote = _remote_files(entry, any_suffix)
        found |= remote
        if len(found) < count + len(remote):
            logger.warning("%s names files of %s twice; they are read once.", _FLAG, without_credentials(entry))
    return Listing(_shard_files(list(found.values())))


def _shard_files(listed: Sequence[ListedFile]) -> list[ShardFile]:
    """Name the files by what differs between their paths, which stays the same if the corpus moves."""
    places = [file.location.removesuffix(f"?{HIDDEN}") for file in listed]
    # Not `commonpath`, which would change a URL's slashes.
    start = os.path.commonprefix(places).rfind("/") + 1  # noqa: RUF071
    stamps = shared_integers(len(listed), 1)
    stamps[:, 0] = [nonzero_hash(file.stamp) if file.stamp else 0 for file in listed]
    files, seen = [], Counter[str]()
    for file, place, stamp in zip(listed, places, stamps, strict=True):
        # URLs may differ in their hidden queries alone.
        seen[place] += 1
        relative = place[start:] if seen[place] == 1 else f"{seen[place]}/{place[start:]}"
        files.append(ShardFile(file, relative, stamp))
    return files


def _local_names(entry: str) -> list[str]:
    return [entry] if os.access(entry, os.F_OK) else _expanded(entry)


def _expanded(pattern: str) -> list[str]:
    """Write out ranges such as {000..127}, as a shell and WebDataset do."""
    first, *pieces = _RANGE.split(pattern)
    names = [first]
    for low, high, after in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        numbers, width = range(int(low), int(high) + 1), len(low) if low.startswith("0") else 0
        if not 0 < len(names) * len(numbers) <= _MAX_NAMES:
            raise UsageError(
                f"{_FLAG} {without_credentials(pattern)}: its ranges must rise, and name at most {_MAX_NAMES:,} files."
            )
        names = [f"{name}{number:0{width}}{after}" for name in names for number in numbers]
    return names


def _local_file(path: Path) -> ListedFile:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    connect = functools.partial(connections.LocalConnection, path)
    size, modified = f"{status.st_size} bytes", str(status.st_mtime_ns)
    return ListedFile(str(path), connect, size, modified, connections.local_stamp(status))


def _remote_files(entry: str, any_suffix: bool) -> dict[str, ListedFile]:
    """The files, each under a key that tells it from all others."""
    if has_hidden_credentials(entry):
        raise UsageError(f"{entry}: a URL's credentials are never recorded. Name the data again, with them.")
    names = _expanded(entry)
    if entry.startswith(_HTTP):
        urls = (url for name in names for url in _http_urls(name, any_suffix))
        return {url: _http_file(url) for url in urls}
    if len(names) > 1 and not glob.has_magic(entry):
        return {file.location: file for file in _named_files(names)}
    file_system, _ = connections.file_system_of(names[0])
    files = (_remote_file(file_system, name, details) for name in names for details in _matches(name, any_suffix))
    return {file.location: file for file in files}


def _http_urls(pattern: str, any_suffix: bool) -> list[str]:
    """A glob or a folder is matched against the links on the server's index pages."""
    address = pattern.partition("?")[0]
    if "*" not in address and not pattern.endswith("/"):
        return [pattern]
    return [details["name"] for details in _matches(pattern, any_suffix)]


def _http_file(url: str) -> ListedFile:
    connect = functools.partial(connections.HttpConnection, url)
    return ListedFile(without_credentials(url), connect, ask_stamp=functools.partial(connections.stamp_from_head, url))


def _matches(url: str, any_suffix: bool) -> list[Mapping[str, Any]]:
    """fsspec's entries for a file, for the files that match a glob, or for the data files in a folder."""
    file_system, path = connections.file_system_of(url)
    if glob.has_magic(path):
        found = file_system.glob(path, detail=True)
    elif url.endswith("/") or file_system.isdir(path):
        found = file_system.find(path, detail=True)
    else:
        return [file_system.info(path)]
    # An index page also links to itself, once for each order in which it can be sorted.
    files = {_plain_path(name): each for name, each in found.items() if each["type"] == "file" and "?" not in name}
    if glob.has_magic(path):
        kept = [name for name in files if not name.name.startswith(".") and not MARKER.fullmatch(name.name)]
    elif any(name.parent.name == DELTA_LOG for name in files):
        raise delta_table_error(without_credentials(url), _FLAG)
    else:
        kept = paths.data_files_among(files, _plain_path(path), _FLAG, any_suffix)
    if not kept:
        if any(each["type"] == "directory" for each in found.values()) and glob.has_magic(path):
            raise UsageError(f"{_FLAG} {without_credentials(url)} matches only folders. Add /* for the files in them.")
        raise FileNotFoundError(url)
    return [files[name] for name in paths.in_natural_order(kept)]


def _plain_path(name: str) -> PurePosixPath:
    return PurePosixPath(without_credentials(name).rpartition("://")[2])


def _named_files(locations: Iterable[str]) -> Iterator[ListedFile]:
    """Files whose names are known. Each folder is listed once, in place of a request for each file."""
    list_folder = functools.cache(_files_in)
    for location in locations:
        if not is_url(location):
            yield _local_file(Path(location))
        elif location.startswith(_HTTP):
            yield _http_file(location)
        else:
            folder, name = posixpath.split(location)
            if name not in list_folder(folder):
                raise UsageError(f"{without_credentials(location)}: no such file.")
            yield list_folder(folder)[name]


def _files_in(folder: str) -> dict[str, ListedFile]:
    file_system, path = connections.file_system_of(folder)
    entries = (each for each in file_system.ls(path, detail=True) if each["type"] == "file")
    return {posixpath.basename(each["name"]): _remote_file(file_system, folder, each) for each in entries}


def _remote_file(file_system: Any, url: str, details: Mapping[str, Any]) -> ListedFile:
    """`url` is the one that was listed."""
    path, version = details["name"], connections.remote_stamp(details)
    location = f"{url.partition('://')[0]}://{path}"
    if "blob_id" not in details:
        connect = functools.partial(connections.FsspecConnection, url, path)
        return ListedFile(location, connect, version, stamp=version)
    found = file_system.resolve_path(path)
    commit = _commit(found.repo_type, found.repo_id, found.revision)
    return ListedFile(
        location,
        functools.partial(connections.hub_connection, found.repo_type, found.repo_id, commit, found.path_in_repo),
        version,
    )


@functools.cache
def _commit(repo_type: str, repo_id: str, revision: str) -> str:
    """The run reads the commit that it listed, whatever is pushed meanwhile."""
    from huggingface_hub import HfApi

    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    # Without it the answer lists every file. The method's annotation omits the list that its documentation asks for.
    only_the_commit: Any = ["sha"]
    return str(HfApi().repo_info(repo_id, repo_type=repo_type, revision=revision, expand=only_the_commit).sha)


@contextmanager
def _as_usage_error(subject: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 - each file system has errors of its own, with no common base
        raise UsageError(f"{subject} cannot be listed: {cause_of(error)}.") from None
