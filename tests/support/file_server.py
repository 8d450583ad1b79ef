"""A web server on the loopback interface that records its requests and fails on demand.

It also answers the few calls of S3's and of the Hub's API that listing and reading a corpus need.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_HUB_API = re.compile(r"api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+(?:/(.*))?)?")
_HUB_FILE = re.compile(r"datasets/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class Request(NamedTuple):
    """A request for a file's content."""

    name: str
    start: int
    end: int


class FileServer(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = []
        """What to do to the next requests: a status to answer with, ("drop", bytes), ("stall", bytes) or None."""
        self.drops_after = None
        """The most bytes that any response gets."""
        self.takes_ranges = self.sends_length = True
        self.refuses_head_with = None

    def handle_error(self, request, client_address):
        """Clients hang up on a response that they no longer need."""

    def requested(self):
        return {request.name for request in self.requests}


@contextmanager
def serving(folder):
    with FileServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _hash(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        name, query = unquote(url.path).strip("/"), parse_qs(url.query)
        if found := _HUB_FILE.fullmatch(name):
            name = f"{found[1]}/{found[2]}"
        path = self.server.folder / name
        if found := _HUB_API.fullmatch(name):
            self._hub(*found.groups(), is_recursive=query.get("recursive", [""])[0].lower() == "true")
        elif "list-type" in query:
            self._bucket(path, query.get("prefix", [""])[0])
        elif path.is_file():
            self._file(name, path)
        elif path.is_dir() and self.command == "GET":
            links = "".join(f'<a href="{each.name}{"/" * each.is_dir()}">' for each in sorted(path.iterdir()))
            self._send(200, links.encode(), {"Content-Type": "text/html"})
        else:
            self._send(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send(self, status, body=b"", headers=(), sent=None, has_length=True):
        self.send_response(status)
        for header in dict(headers).items():
            self.send_header(*header)
        if has_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body[:sent])
        if not has_length or len(body[:sent]) < len(body):
            self.close_connection = True

    def _file(self, name, path):
        server, content = self.server, path.read_bytes()
        headers = {"ETag": f'"{_hash(path)}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            self._send(server.refuses_head_with or 200, content, headers)
            return
        status, start, end = 200, 0, len(content)
        if server.takes_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, end = int(wanted[1]), min(int(wanted[2] or end) + 1, end)
            status, headers["Content-Range"] = 206 if start < end else 416, f"bytes {start}-{end - 1}/{len(content)}"
        server.requests.append(Request(name, start, end))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            self._send(fault)
            return
        kind, sent = fault or ("drop", server.drops_after)
        self._send(status, content[start:end], headers, sent, server.sends_length)
        if kind == "stall":
            time.sleep(1)

    def _bucket(self, bucket, prefix):
        files = {str(path.relative_to(bucket)): path for path in sorted(bucket.rglob("*")) if path.is_file()}
        entries = "".join(
            f'<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>"{_hash(path)}"</ETag></Contents>'
            for key, path in files.items()
            if key.startswith(prefix)
        )
        count = entries.count("<Contents>")
        self._send(200, f"<ListBucketResult><KeyCount>{count}</KeyCount>{entries}</ListBucketResult>".encode())

    def _hub(self, repo, call, folder, is_recursive):
        root = self.server.folder / repo
        if call != "tree":
            self._send(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        elif (root / (folder or "")).is_dir():
            paths = sorted((root / (folder or "")).glob("**/*" if is_recursive else "*"))
            entries = [
                {"path": str(path.relative_to(root)), "type": "directory", "oid": COMMIT}
                | ({"type": "file", "oid": _hash(path), "size": path.stat().st_size} if path.is_file() else {})
                for path in paths
            ]
            self._send(200, json.dumps(entries).encode())
        else:
            self._send(404, headers={"X-Error-Code": "EntryNotFound"})
