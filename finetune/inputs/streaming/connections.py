"""One attempt at reading a file's bytes, from a disk, a web server or an fsspec file system. None of these retries."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, Protocol

from engines.errors import UsageError

STALL_SECONDS = 60.0

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_UNENCODED = {"Accept-Encoding": "identity"}
_DISCARDED_BYTES = 1 << 20
_BLOCK_BYTES = 8 << 20
# What s3fs, gcsfs, adlfs and the Hub call the hash of a file's content.
_HASH_KEYS = ("ETag", "md5Hash", "etag", "blob_id", "xet_hash")
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}


class Refused(Exception):
    """Asking again would give the same answer."""


class Busy(Exception):
    """The server cannot answer now, and may have said how many seconds to wait."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Connection(Protocol):
    size: int | None
    """Known after the first read, or at the latest once the end has been read."""
    stamp: str | None
    """What identifies the content that the latest read came from. None if it cannot change."""

    def read(self, start: int, count: int, *, is_sequential: bool) -> bytes:
        """At most `count` bytes, and none only at the end of the file. `is_sequential` says that the rest follows."""

    def close(self) -> None:
        """Release what is open. A later read opens it again."""


class LocalConnection:
    size: int | None = None
    stamp: str | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def read(self, start: int, count: int, *, is_sequential: bool) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        data = os.pread(self._descriptor, count, start)
        status = os.fstat(self._descriptor)
        self.size, self.stamp = status.st_size, local_stamp(status)
        return data

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class HttpConnection:
    """fsspec's own takes a busy server for a missing file, and does not notice a file that changes between requests."""

    size: int | None = None
    stamp: str | None = None

    def __init__(self, url: str, headers: Mapping[str, str] | None = None, *, is_immutable: bool = False) -> None:
        import requests

        self._url, self._is_immutable = url, is_immutable
        self._session = requests.Session()
        self._session.headers.update({**(headers or {}), **_UNENCODED})
        self._response: Any = None
        self._at = 0
        self._range_end: int | None = None
        self._suspected_size: int | None = None

    def read(self, start: int, count: int, *, is_sequential: bool) -> bytes:
        if self.size is not None and start >= self.size:
            return b""
        if not self._leads_to(start):
            self._request(start, None if is_sequential else start + count)
        # A server that ignores ranges sends the file from its first byte.
        while self._at < start and self._receive(min(start - self._at, _DISCARDED_BYTES)):
            pass
        return self._receive(count)

    def close(self) -> None:
        self._close_response()
        self._session.close()

    def _leads_to(self, start: int) -> bool:
        if self._response is None:
            return False
        return self._at <= start if self._range_end is None else self._at == start < self._range_end

    def _request(self, start: int, end: int | None) -> None:
        self._close_response()
        wanted = {"Range": f"bytes={start}-{'' if end is None else end - 1}"}
        self._response = response = self._session.get(self._url, headers=wanted, stream=True, timeout=STALL_SECONDS)
        headers, length = response.headers, response.headers.get("Content-Length", "")
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if self.size is not None:
                raise Refused("it has changed, and is now shorter")
            if start == 0 and not self._is_immutable:
                self.stamp = "empty"
            self._at = self.size = start
            return
        _check_status(response)
        self._at, self._range_end = 0, None
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            sent = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
            if sent is None or not int(sent[1]) <= start <= int(sent[2]):
                raise Refused("the server sends another part of it than the one that is asked for")
            self._at, self._range_end, length = int(sent[1]), int(sent[2]) + 1, sent[3]
        self.size = int(length) if length.isdecimal() else None
        if not self._is_immutable:
            self.stamp = _http_stamp(headers, self.size)

    def _receive(self, count: int) -> bytes:
        if self._at == self.size:
            return b""
        # Unlike `read`, this loses nothing of what came before a failure.
        if data := self._response.raw.read1(count, decode_content=False):
            self._at += len(data)
            return data
        # With neither a length nor chunks, the end looks like a dropped connection. It counts once it has come twice.
        is_end = self._range_end is None and (self._response.raw.chunked or self._suspected_size == self._at)
        self._suspected_size = self._at
        if self.size is not None or not is_end:
            raise ConnectionError("the connection was closed before the end of the file")
        self.size = self._at
        return b""

    def _close_response(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None


class FsspecConnection:
    """`path` is a file of the file system that `url` names."""

    size: int | None = None
    stamp: str | None = None

    def __init__(self, url: str, path: str) -> None:
        self._url, self._path = url, path
        self._file: Any = None
        self._open_files = ExitStack()
        self._block_start, self._block = 0, b""

    def read(self, start: int, count: int, *, is_sequential: bool) -> bytes:
        if self._file is None:
            self._open()
        assert self.size is not None
        if start >= self.size:
            return b""
        if not 0 <= start - self._block_start < len(self._block):
            self._file.seek(start)
            # The first read may only be for the format.
            wanted = max(count, _BLOCK_BYTES) if is_sequential and start else count
            self._block_start, self._block = start, self._file.read(min(wanted, self.size - start))
            if not self._block:
                raise ConnectionError("the connection was closed before the end of the file")
        offset = start - self._block_start
        return self._block[offset : offset + count]

    def close(self) -> None:
        self._file, self._block = None, b""
        with suppress(OSError):
            self._open_files.close()

    def _open(self) -> None:
        # A file system's connections and event loop do not survive a fork, and its listings may be days old.
        file_system, _ = file_system_of(self._url)
        file_system.invalidate_cache()
        details = file_system.info(self._path)
        self.size, self.stamp = details["size"], remote_stamp(details)
        self._file = self._open_files.enter_context(file_system.open(self._path, "rb", cache_type="none"))


def stamp_from_head(url: str) -> str | None:
    """None if the server does not answer a HEAD request, as it does not for a URL that is signed for GET."""
    import requests

    try:
        response = requests.head(url, headers=_UNENCODED, allow_redirects=True, timeout=STALL_SECONDS)
    except requests.RequestException:
        return None
    return _http_stamp(response.headers, response.headers.get("Content-Length")) if response.ok else None


def hub_connection(repo_type: str, repo_id: str, commit: str, path: str) -> HttpConnection:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url = hf_hub_url(repo_id, path, repo_type=repo_type, revision=commit)
    return HttpConnection(url, build_hf_headers(), is_immutable=True)


def file_system_of(url: str) -> tuple[Any, str]:
    """This process's fsspec file system for a URL, and the URL's path in it."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        advice = f"Run: pip install 'ds-finetune[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else f"{error}."
        needs = "a glob or a folder at" if _EXTRAS.get(protocol) == "http" else "data at"
        raise UsageError(f"{needs} {protocol}:// needs a package that is not installed. {advice}") from error
    except ValueError as error:
        raise UsageError(f"{protocol}:// is not a protocol that fsspec knows, such as hf, s3, gs or https.") from error
    return fsspec.url_to_fs(url)


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, {status.st_mtime_ns}"


def remote_stamp(details: Mapping[str, Any]) -> str:
    """From a file's entry in a listing of fsspec."""
    hashes = [str(details[key]).strip('"') for key in _HASH_KEYS if details.get(key)]
    return ", ".join([f"{details['size']} bytes", *hashes[:1]])


def _http_stamp(headers: Mapping[str, str], size: int | str | None) -> str:
    return headers.get("ETag", "").removeprefix("W/") or f"{size}, {headers.get('Last-Modified')}"


def _check_status(response: Any) -> None:
    status = response.status_code
    answer = f"the server answers {status} {response.reason or ''}".rstrip()
    if status in _TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        seconds = response.headers.get("Retry-After", "")
        raise Busy(answer, int(seconds) if seconds.isdecimal() else 0)
    if status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        raise Refused(answer)
