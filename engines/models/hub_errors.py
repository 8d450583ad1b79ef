"""Why the Hugging Face hub did not serve a file. The libraries report most causes as one and the same OSError."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from engines.errors import UsageError

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_TRY_AGAIN = "Try again; the files that have arrived are kept."


class HubError(UsageError):
    """The hub did not serve a file that it may well have."""


class HubUnreachable(HubError):
    """The hub could not be asked whether it has the file."""


class BrokenTransfer(HubError):
    """The hub has the file, and it did not arrive whole."""


class NotOnHub(HubError):
    """A mirror's bare 404, which does not say whether it lacks the file or the whole model."""


@contextmanager
def explained(name: str, *, only_downloads: bool = False) -> Iterator[None]:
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
        # By its package's name, because huggingface_hub 1 uses httpx, and 2 uses httpx2.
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
    return BrokenTransfer(f"the download of {name} from the hub broke off ({_detail(error)}). {_TRY_AGAIN}")


def _detail(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
