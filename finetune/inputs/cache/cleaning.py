"""What is in the cache's folder, and removing it without disturbing a live run."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engines.errors import UsageError
from finetune.inputs.cache.arrays import DAMAGE_MARKER
from finetune.inputs.cache.folder import DESCRIPTION_FILE, lock_of, read_description
from finetune.inputs.cache.keys import code_digest
from finetune.inputs.cache.store import is_current

Kind = Literal["table", "partial", "digest", "lock"]
State = Literal["current", "outdated", "abandoned", "damaged"]

_KEY = "[0-9a-f]{32}"
_FOLDER_NAME = re.compile(rf"{_KEY}(\.partial)?")
_FILE_NAME = re.compile(rf"{_KEY}\.(partial|digest|lock|digest\.lock)")
_NAME_IN_TABLE = re.compile(
    rf"\w+\.(values|offsets)|digests|rows|{re.escape(DESCRIPTION_FILE)}|{DAMAGE_MARKER}|{_KEY}\.lock"
)


@dataclass(frozen=True, kw_only=True)
class CacheItem:
    """A table, an unfinished build, the remembered hash of a data file, or a lock file."""

    path: Path
    kind: Kind
    state: State
    """A table is `outdated` if other code built it, and a hash is `abandoned` once its file has changed or gone."""
    size: int
    last_used: float
    is_busy: bool
    """Whether a live process builds or uses it."""
    rows: int | None = None
    sources: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Cleaning:
    """What to remove, besides all that is abandoned or damaged."""

    everything: bool = False
    outdated: bool = False
    max_age_seconds: float | None = None
    max_size: float | None = None
    is_dry_run: bool = False

    def run(self, items: list[CacheItem]) -> Iterator[tuple[CacheItem, bool]]:
        """Yield each item that is due, with False if a live process keeps it from being removed."""
        size = sum(item.size for item in items)
        # For `max_size`, what goes in any case comes first, and then the tables that were used least recently.
        for item in sorted(items, key=lambda item: (item.kind == "table", not self._is_due(item), item.last_used)):
            is_over = item.kind == "table" and self.max_size is not None and size > self.max_size
            if not self._is_due(item) and not is_over:
                continue
            is_removed = not item.is_busy and (self.is_dry_run or _remove(item))
            if is_removed:
                size -= item.size
            yield item, is_removed

    def _is_due(self, item: CacheItem) -> bool:
        if self.everything or item.state in ("abandoned", "damaged") or (self.outdated and item.state == "outdated"):
            return True
        if item.kind != "table" or self.max_age_seconds is None:
            return False
        return time.time() - item.last_used > self.max_age_seconds


def list_items(folder: Path) -> list[CacheItem]:
    """All that the cache wrote in `folder`, the latest used first. Anything else is left out, and so never removed."""
    items = []
    try:
        for path in folder.iterdir() if folder.exists() else ():
            # A live run may rename or remove something meanwhile, and another user's table may be private.
            with suppress(FileNotFoundError, PermissionError):
                if kind := _kind_of(path):
                    items.append(_item(path, kind))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}. Check --cache_dir.") from error
    return sorted(items, key=lambda item: -item.last_used)


def _kind_of(path: Path) -> Kind | None:
    if _is_own_folder(path):
        if path.suffix:
            return "partial"
        return "table" if (path / "digests").exists() or _description(path) else None
    if not _is_own_file(path, _FILE_NAME):
        return None
    kinds: dict[str, Kind] = {".partial": "partial", ".digest": "digest", ".lock": "lock"}
    return kinds[path.suffix]


def _is_own_file(path: Path, names: re.Pattern[str]) -> bool:
    return bool(names.fullmatch(path.name)) and path.is_file() and not path.is_symlink()


def _is_own_folder(path: Path) -> bool:
    if not _FOLDER_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    return all(_is_own_file(each, _NAME_IN_TABLE) or _is_own_folder(each) for each in path.iterdir())


def _item(path: Path, kind: Kind) -> CacheItem:
    files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    description = _description(path) if kind == "table" else {}
    with _claimed(path, kind, creates_lock=False) as is_free:
        is_busy = not is_free
    # The first release recorded neither the rows nor the sources as such.
    rows = description["sizes"]["digests"] // 8 if "sizes" in description else description.get("rows")
    return CacheItem(
        path=path,
        kind=kind,
        state=_state(path, kind, description, is_busy),
        size=sum(file.stat().st_size for file in files),
        last_used=(path / DESCRIPTION_FILE if description else path).stat().st_mtime,
        is_busy=is_busy,
        rows=rows,
        sources=tuple(description.get("sources") or description.get("notes", {}).get("paths", ())),
    )


def _description(table: Path) -> dict[str, Any]:
    try:
        return read_description(table)
    except (FileNotFoundError, ValueError):
        return {}


def _state(path: Path, kind: Kind, description: dict[str, Any], is_busy: bool) -> State:
    if kind != "table":
        is_needed = is_current(path) if kind == "digest" else is_busy
        return "current" if is_needed else "abandoned"
    if not description or (path / DAMAGE_MARKER).exists():
        return "damaged"
    return "current" if description.get("code") == code_digest() else "outdated"


def _remove(item: CacheItem) -> bool:
    """False if a process has begun to use the item since it was listed."""
    path = item.path
    try:
        with _claimed(path, item.kind, creates_lock=True) as is_free:
            if not is_free:
                return False
            with suppress(FileNotFoundError):
                if item.kind == "table":
                    # If the removal is interrupted, what is left looks like an abandoned build.
                    path = path.rename(path.with_suffix(".partial"))
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    except OSError as error:
        raise UsageError(f"cannot remove {item.path}: {error.strerror}.") from error
    return True


def _build_lock(path: Path, kind: Kind) -> Path:
    if kind == "lock":
        return path
    is_of_a_digest = kind == "digest" or (kind == "partial" and not path.is_dir())
    return lock_of(path.with_suffix(".digest" if is_of_a_digest else ""))


@contextmanager
def _claimed(path: Path, kind: Kind, *, creates_lock: bool) -> Iterator[bool]:
    """Yield whether no other process builds or uses `path`. If so, none can begin to until the block ends."""
    lock = _build_lock(path, kind)
    with ExitStack() as held:
        is_free = _try_lock(lock, held, creates=creates_lock)
        if is_free and creates_lock:
            held.callback(lock.unlink, missing_ok=True)
        yield is_free and (kind != "table" or _try_lock(path / DESCRIPTION_FILE, held, creates=False))


def _try_lock(path: Path, held: ExitStack, *, creates: bool) -> bool:
    """Take an exclusive lock until `held` closes. Nobody holds a file that is missing."""
    # NFS gives an exclusive lock only on a file that is open for writing.
    mode = os.O_RDWR if creates or os.access(path, os.W_OK) else os.O_RDONLY
    try:
        descriptor = os.open(path, mode | os.O_NOFOLLOW | (os.O_CREAT if creates else 0), 0o666)
    except FileNotFoundError:
        return True
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        # Where the file system has no locks, any table may be in use.
        return False
    # Its last holder may have removed the file, and a third process may then hold a new one.
    return os.fstat(descriptor).st_nlink > 0
