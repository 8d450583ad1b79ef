"""A shard's file: bytes that outlast a failing network, and that are known to come from one version of the file."""

import io
import logging
import random
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tenacity

from engines.errors import DamagedData
from engines.system.urls import without_credentials
from finetune.inputs.streaming.connections import Busy, Connection, Refused
from finetune.inputs.streaming.shared import nonzero_hash

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0
"""How long a file may give no new byte. The other ranks wait meanwhile, so it is well below `--ddp_timeout`."""
FIRST_DELAY_SECONDS = 0.5

_MAX_DELAY_SECONDS = 30.0
# Before training there is nothing to lose, and the likeliest cause is a mistyped address.
_PATIENCE_AT_START_SECONDS = 30.0
_LASTING_ERRORS = (Refused, FileNotFoundError, IsADirectoryError, PermissionError, ssl.SSLCertVerificationError)
_BUFFER_BYTES = 1 << 16
# The global generator is seeded, and the same in every reader.
_JITTER = random.SystemRandom()


class ListedFile(NamedTuple):
    """What a listing says of a file. `version` and `modified` are those of a `Shard`."""

    location: str
    """The path or URL, without credentials."""
    connect: Callable[[], Connection]
    version: str | None = None
    modified: str | None = None
    stamp: str | None = None
    """What a connection to it must report."""
    ask_stamp: Callable[[], str | None] = lambda: None
    """Asks for a stamp that the listing did not give, and for no content."""


@dataclass(frozen=True, eq=False)
class ShardFile:
    """The readers take it in place of a `Path`."""

    listed: ListedFile
    relative: str
    """Its path below the folder that holds the whole corpus."""
    stamp: np.ndarray
    """One shared integer: the hash of the listing's stamp, or else of the first that any reader was given."""

    def __str__(self) -> str:
        return self.listed.location

    @property
    def name(self) -> str:
        return self.relative.rpartition("/")[2]

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_RetryingReader(self, PATIENCE_SECONDS, is_sequential=True), _BUFFER_BYTES)

    @property
    def version(self) -> str | None:
        """The listing's, or else the stamp's hash once any process has opened the file."""
        return self.listed.version or (str(self.stamp[0]) if self.stamp[0] else None)

    def has_version(self, version: str) -> bool:
        # Some servers refuse HEAD or answer it with other headers, so it can only confirm a version.
        if self.version is None and (stamp := self.listed.ask_stamp()) and str(nonzero_hash(stamp)) == version:
            self.check_stamp(stamp)
        self._learn_version()
        return self.version == version

    def identity(self) -> list[Any]:
        """What tells this version of the file from others, as JSON."""
        self._learn_version()
        return [self.listed.location, self.listed.version, int(self.stamp[0])]

    def check_stamp(self, stamp: str | None) -> None:
        if stamp is None:
            return
        if not self.stamp[0]:
            self.stamp[0] = nonzero_hash(stamp)
        if int(self.stamp[0]) != nonzero_hash(stamp):
            raise self.changed_error()

    def changed_error(self) -> DamagedData:
        return DamagedData(
            f"{self} has changed since the run listed or read it, so its examples are no longer the same. Restore it, "
            "or resume with --resume_with_changes data to go on from the same place in it."
        )

    def _learn_version(self) -> None:
        if self.version is None:
            with _RetryingReader(self, _PATIENCE_AT_START_SECONDS, is_sequential=False) as reader:
                reader.read(1)


class _RetryingReader(io.RawIOBase):
    """It raises only `DamagedData`, which the decompressors and pyarrow pass on unchanged."""

    def __init__(self, file: ShardFile, patience: float, *, is_sequential: bool) -> None:
        self._file, self._patience = file, patience
        self._connection = file.listed.connect()
        self._at = 0
        self._is_sequential = is_sequential

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            while self._connection.size is None:
                self._at += len(self._read(_BUFFER_BYTES))
            offset += self._connection.size
        elif whence == io.SEEK_CUR:
            offset += self._at
        self._is_sequential &= offset == self._at
        self._at = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, as a local file does: pyarrow and `peek` take a short read for the end."""
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and (data := self._read(len(view) - filled)):
            view[filled : filled + len(data)] = data
            filled += len(data)
            self._at += len(data)
        return filled

    def close(self) -> None:
        self._connection.close()
        super().close()

    def _read(self, count: int) -> bytes:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(2) & tenacity.stop_after_delay(self._patience),
            wait=self._delay,
            before_sleep=self._warn,
            reraise=True,
        )
        try:
            return retrying(self._attempt, count)
        except DamagedData:
            raise
        except Exception as error:  # noqa: BLE001 - each file system has errors of its own, with no common base
            message = f"{self._file} cannot be read: {cause_of(error)}. Check its name and your access."
            if _is_transient(error):
                message = (
                    f"{self._failure(error)} It was tried for {self._patience:.0f} s. Go on once it can be reached."
                )
            raise DamagedData(message) from None

    def _attempt(self, count: int) -> bytes:
        try:
            return self._connection.read(self._at, count, is_sequential=self._is_sequential)
        except Exception:
            self._connection.close()
            raise
        finally:
            self._file.check_stamp(self._connection.stamp)

    def _delay(self, state: Any) -> float:
        """The first retry is immediate and silent: servers close connections that idle while the loop catches up."""
        backoff = tenacity.wait_exponential(FIRST_DELAY_SECONDS / 2, _MAX_DELAY_SECONDS)
        delay = backoff(state) * _JITTER.uniform(0.5, 1) if state.attempt_number > 1 else 0
        error = state.outcome.exception()
        return max(delay, min(error.seconds, self._patience)) if isinstance(error, Busy) else delay

    def _warn(self, state: Any) -> None:
        if state.attempt_number == 2:
            logger.warning(
                "%s Trying again for up to %.0f s.", self._failure(state.outcome.exception()), self._patience
            )

    def _failure(self, error: BaseException) -> str:
        return f"{self._file} cannot be read at byte {self._at:,}: {cause_of(error)}."


def _is_transient(error: BaseException) -> bool:
    is_lasting = isinstance(error, _LASTING_ERRORS) or isinstance(_innermost(error), _LASTING_ERRORS)
    return isinstance(error, Exception) and not isinstance(error, DamagedData) and not is_lasting


def cause_of(error: BaseException) -> str:
    """The innermost error's words. The outer ones, which libraries wrap around it, repeat the URL with its query."""
    error = _innermost(error)
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    words = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    return without_credentials(words).removesuffix(".")


def _innermost(error: BaseException) -> BaseException:
    while (inner := error.__cause__ or error.__context__) and not isinstance(error, Refused | Busy):
        error = inner
    return error
