"""Downloads a model's files from the Hugging Face hub, once for all the ranks that share a cache.

The libraries report most failures as the same OSError, so this module also works out the cause.
"""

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
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import WeakFileLock

from engines.distributed import launch
from engines.errors import UsageError
from engines.storage.manifest import is_unlisted
from engines.system.nesting import refuse_deep_json

logger = logging.getLogger(__name__)

_SMALL_JSON_FILES = ("config.json", ".index.json", "special_tokens_map.json", "added_tokens.json")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_TRY_AGAIN = "Try again; the files that have arrived are kept."


class HubError(UsageError):
    """The hub did not serve a file that it may have."""


class HubUnreachable(HubError):
    """The hub could not be asked whether it has the file."""


class BrokenTransfer(HubError):
    """The hub has the file, but the download is incomplete."""


class NotOnHub(HubError):
    """A mirror's bare 404, which does not say whether it lacks the file or the whole model."""


@contextmanager
def explain_hub_errors(name: str, *, only_downloads: bool = False) -> Iterator[None]:
    """Raise a `HubError` for any error that the hub or the network caused, and leave the others as they are."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if failure := _failure(name, _causes(error)):
            raise failure from error
        # Xet's transfers, and the check of a file's size, fail with these plain types.
        if only_downloads and type(error) in (RuntimeError, OSError) and getattr(error, "errno", None) is None:
            raise _broken_transfer(name, error) from error
        raise


def _causes(error: BaseException | None) -> list[BaseException]:
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__
    return causes


def _failure(name: str, causes: list[BaseException]) -> HubError | None:
    for cause in causes:
        if isinstance(cause, RemoteEntryNotFoundError):
            return None
        if type(cause) is HfHubHTTPError and cause.response.status_code == 404:
            return NotOnHub(f"{name} is not a folder here, and the hub lacks it or one of its files. Check the name.")
        if isinstance(cause, HfHubHTTPError):
            return HubError(_refusal(name, cause))
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
        missing = f"{name} is not a folder here, the cache lacks some of its files, and"
        if constants.HF_HUB_OFFLINE:
            return HubUnreachable(f"{missing} HF_HUB_OFFLINE is set. Unset it, or run `hf download {name}` first.")
        return HubUnreachable(
            f"{missing} the hub at {constants.ENDPOINT} cannot be reached ({_detail(causes[-1])}). Check the "
            "connection, or copy the model to a folder here and name that."
        )
    for cause in causes:
        # Matched by package name, because huggingface_hub 1 uses httpx and 2 uses httpx2.
        if type(cause).__module__.startswith("httpx") or isinstance(cause, ConnectionError | TimeoutError):
            return _broken_transfer(name, cause)
    return None


def _refusal(name: str, error: HfHubHTTPError) -> str:
    status = error.response.status_code
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}."
    if isinstance(error, RepositoryNotFoundError):
        return f"{name} is neither a folder here nor a model on the hub. Check the name; if it is private, {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no such revision on the hub. Correct --model_revision."
    if status == 429:
        return (
            f"the hub is limiting this machine's requests (HTTP 429), and did not serve {name}. Wait a few minutes. "
            f"For a higher limit, {_LOG_IN}; if the model is in the cache, set HF_HUB_OFFLINE=1."
        )
    detail = f"HTTP {status}: {error.server_message}" if error.server_message else f"HTTP {status}"
    if status in (401, 403):
        return f"the hub refused access to {name} ({detail}). With a token that may read it, {_LOG_IN}."
    return f"the hub failed to serve {name} ({detail}). {_TRY_AGAIN}"


def _broken_transfer(name: str, error: BaseException) -> HubError:
    return BrokenTransfer(f"the download of {name} from the hub was interrupted ({_detail(error)}). {_TRY_AGAIN}")


def _detail(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


class ModelFiles:
    """Files from a folder, or from one commit on the hub. After the hub's first failure, only the cache is read."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self._name, self._cache_dir = name, cache_dir
        self.revision = revision
        """The commit hash, once a file has been fetched."""
        self.is_pinned = False
        self.failure: HubError | None = None

    def fetch(self, file: str) -> Path | None:
        """Return the file's path, or None if there is no such file or the hub failed."""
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
                with explain_hub_errors(self._name, only_downloads=True):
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
        """Call after fetching optional files. If the hub did not say whether it has them, the cache decides."""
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
    """The first rank to arrive fetches `what`, such as "weights". The others wait, then read its commit from the cache.

    A job reads its config before the process group exists, so ranks take turns through a file lock and leave a note
    beside it.
    """
    files = ModelFiles(name, revision, cache_dir)
    if launch.rank_info().size == 1 or Path(name).is_dir():
        yield files
        return
    key = xxhash.xxh3_64_hexdigest(json.dumps([name, revision, what]).encode())
    path = Path(cache_dir or constants.HF_HUB_CACHE, ".locks", "ds-finetune", f"{key}.json").expanduser()
    arrival = time.time()
    with ExitStack() as turn:
        # If the cache is read-only, each rank asks the hub itself.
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
