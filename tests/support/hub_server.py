"""A stand-in for the Hugging Face hub on the loopback interface, with the calls that an upload makes."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER, WRITE_TOKEN, READ_TOKEN = "spoke", "hf_may_write", "hf_may_read"
_COMMIT = "c0ffee" + "0" * 34


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {}})
    """Each branch's files, by name."""
    commits: int = 0


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files = {}, {}
        self.is_full = False


@contextmanager
def serving():
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._answer(self.path.partition("?")[0], body)
        content = json.dumps({"error": answer} if status >= 400 else answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def _answer(self, path, body):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith("/storage/"):
            hub.large_files[path.removeprefix("/storage/")] = body
            return 200, {}
        if token not in (READ_TOKEN, WRITE_TOKEN):
            return 401, "Invalid credentials"
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": USER}
        if path.endswith("/info/lfs/objects/batch"):
            if hub.is_full:
                return 403, "Storage limit reached"
            objects = json.loads(body)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{hub.url}/storage/{each['oid']}"}}} for each in objects]
            return 200, {"objects": uploads}
        if path == "/api/repos/create":
            return self._create(json.loads(body), token)
        name, call, rest = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*)/?(.*)", path).groups()
        if name not in hub.repos:
            return 404, "Repository not found"
        if call not in ("", "tree") and (token != WRITE_TOKEN or not name.startswith(f"{USER}/")):
            return 403, "You have read access only"
        return 200, self._call(name, call, rest, body)

    def _create(self, request, token):
        name = f"{request['organization']}/{request['name']}"
        answer = {"url": f"{self.server.url}/{name}"}
        if token != WRITE_TOKEN or request["organization"] != USER:
            return 403, "You don't have the rights to create a model under that namespace"
        self.server.repos.setdefault(name, Repo(request.get("private") or request.get("visibility") == "private"))
        return 200, answer

    def _call(self, name, call, branch, body):
        repo = self.server.repos[name]
        if call == "tree":
            return [{"type": "file", "path": path, "size": 1, "oid": _COMMIT} for path in repo.branches[branch]]
        if call == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths}
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if call == "commit":
            repo.commits += 1
            self._commit(repo.branches[branch], map(json.loads, body.splitlines()))
            return {"commitUrl": f"{self.server.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}
        if call == "branch":
            repo.branches.setdefault(branch, dict(repo.branches["main"]))
        return {"id": name, "private": repo.private}

    def _commit(self, files, lines):
        for line in lines:
            key, value = line["key"], line["value"]
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
