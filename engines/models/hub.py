"""A model's files on the Hugging Face hub, fetched once for all the ranks that share a cache."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import xxhash
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import WeakFileLock

from engines.distributed import launch
from engines.errors import UsageError
from engines.models.hub_errors import BrokenTransfer, HubError, NotOnHub, explained
from engines.storage.manifest import is_unlisted
from engines.system.nesting import refuse_deep_json

logger = logging.getLogger(__name__)

_SMALL_JSON_FILES = ("config.json", ".index.json", "special_tokens_map.json", "added_tokens.json")


class ModelFiles:
    """Files from a folder, or from one commit on the hub. After the hub's first failure, only the cache is read."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self._name, self._cache_dir = name, cache_dir
        self.revision = revision
        """The commit, once a file has come."""
        self.is_pinned = False
        self.failure: HubError | None = None

    def fetch(self, file: str) -> Path | None:
        """None if there is no such file, or if the hub failed."""
        path = self._fetch(file)
        if path is not None and file.endswith(_SMALL_JSON_FILES):
            refuse_deep_json(path)
        return path

    def _fetch(self, file: str) -> Path | None:
        if Path(self._name).is_dir():
            path = Path(self._name, file)
            return path if path.is_file() and not is_unlisted(path) else None
        try:
            # The cache also records which files a commit does not have.
            cached = try_to_load_from_cache(self._name, file, self._cache_dir, self.revision)
            if self.failure is None and not (self.is_pinned and cached is not None):
                with explained(self._name, only_downloads=True):
                    cached = hf_hub_download(self._name, file, revision=self.revision, cache_dir=self._cache_dir)
        except HFValidationError as error:
            raise UsageError(f"{self._name} is neither a folder here nor the name of a model on the hub.") from error
        except (RemoteEntryNotFoundError, NotOnHub):
            return None
        except HubError as error:
            if cached is None:
                self.failure = error
        if not isinstance(cached, str):
            return None
        self.revision, self.is_pinned = Path(cached).parents[file.count("/")].name, True
        return Path(cached)

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def check_optional(self, what: str) -> None:
        """After files that a model need not have. If the hub does not say whether it has them, the cache decides."""
        if isinstance(self.failure, BrokenTransfer):
            raise self.failure
        if self.failure is not None and not constants.HF_HUB_OFFLINE:
            logger.warning(
                "The %s of %s is what the cache holds, which may not be all of it. If the cache is complete, set "
                "HF_HUB_OFFLINE=1. If not: %s",
                what,
                self._name,
                self.failure,
            )


@contextmanager
def model_files(name: str, what: str, *, revision: str | None, cache_dir: str | None) -> Iterator[ModelFiles]:
    """The first rank to come fetches `what`, such as "weights". The others wait, and read its commit from the cache.

    A job reads its config before its ranks have met, so they take turns by a lock, and leave a note beside it.
    """
    files = ModelFiles(name, revision, cache_dir)
    if launch.rank_info().size == 1 or Path(name).is_dir():
        yield files
        return
    key = xxhash.xxh3_64_hexdigest(json.dumps([name, revision, what]).encode())
    path = Path(cache_dir or constants.HF_HUB_CACHE, ".locks", "ds-finetune", f"{key}.json").expanduser()
    arrival = time.time()
    with ExitStack() as turn:
        # In a cache that cannot be written, each rank asks for itself.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            turn.enter_context(WeakFileLock(path.with_suffix(".lock")))
        note = _read_note(path)
        if "error" in note and note["time"] > arrival:
            raise HubError(note["error"])
        if "commit" in note and note["time"] > psutil.Process().create_time():
            turn.close()
            files.revision, files.is_pinned = note["commit"], True
            # Should the hub recover, this rank must not get a file that the first went without.
            if note.get("failure"):
                files.failure = HubError(note["failure"])
            yield files
            return
        try:
            yield files
        except HubError as error:
            _write_note(path, error=str(error))
            raise
        if files.is_pinned:
            _write_note(path, commit=files.revision, failure=str(files.failure) if files.failure else None)


def _read_note(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def _write_note(path: Path, **content: str | None) -> None:
    with suppress(OSError):
        path.write_text(json.dumps({"time": time.time(), **content}))
