"""llama.cpp's and Ollama's real servers, on a free loopback port. A test that needs a missing one is skipped."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import pytest
import requests

_SECONDS = 60


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


class Server:
    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.session = requests.Session()
        self.session.trust_env = False

    def post(self, path, **body):
        response = self.session.post(f"http://127.0.0.1:{self.port}{path}", json=body, timeout=_SECONDS)
        assert response.ok, response.text
        return response.json()

    @contextmanager
    def running(self, command, health, environment=None):
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, env=environment)
            try:
                deadline = time.monotonic() + _SECONDS
                while not self._answers(health):
                    assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                    time.sleep(0.02)
                yield self
            finally:
                process.terminate()
                process.wait(_SECONDS)
                log.seek(0)
                print(log.read()[-3000:])

    def _answers(self, path):
        with suppress(requests.ConnectionError):
            return self.session.get(f"http://127.0.0.1:{self.port}{path}", timeout=_SECONDS).ok


def llama_server(gguf_file):
    """Its cache of keys and values is in fp32, so that it differs from transformers only by rounding."""
    server = Server()
    place = ["--host", "127.0.0.1", "--port", server.port, "--offline"]
    small = ["--no-warmup", "--threads", 1, "--parallel", 1, "--ctx-size", 512, "--fit", "off"]
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    command = [program("llama-server"), "--model", gguf_file, *place, *small, *exact]
    return server.running(command, "/health")


class Ollama(Server):
    def __init__(self, home):
        super().__init__()
        own = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": f"127.0.0.1:{self.port}"}
        self.environment = os.environ | {name: str(value) for name, value in own.items()} | {"OLLAMA_NO_CLOUD": "1"}

    def serving(self):
        return self.running([program("ollama"), "serve"], "/api/version", self.environment)

    def create(self, name, modelfile):
        command = [program("ollama"), "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=_SECONDS)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, **body):
        options = {"num_thread": 1, "num_ctx": 512, "temperature": 0, "num_predict": 1} | body.pop("options", {})
        return self.post("/api/chat", model=name, messages=messages, stream=False, options=options, **body)

    def prompt(self, name, messages):
        """The text that the Modelfile's template makes of the messages."""
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
