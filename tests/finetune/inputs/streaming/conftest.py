import functools

import pytest

from finetune.inputs.streaming import connections, files
from tests.support.chats import tiny_tokenizer
from tests.support.file_server import serving
from tests.support.streams import shards_of


@pytest.fixture(scope="package")
def tokenizer():
    return tiny_tokenizer("chatml")


@pytest.fixture
def shards(tokenizer, tmp_path):
    return functools.partial(shards_of, tokenizer, tmp_path / "cache")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves `tmp_path`, and retries hardly wait."""
    monkeypatch.setattr(files, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 20)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    with serving(tmp_path) as running:
        yield running
