import json
import logging

import pytest

from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions


@pytest.fixture
def write(tmp_path):
    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def load(tmp_path, write):
    """The examples of some rows, or of a file."""

    def load(data, tokenizer, *, model_limit=None, seed=0, **flags):
        options = ClmDataOptions(train_file=write(data) if isinstance(data, list) else data, **flags)
        return load_clm_examples(options, tokenizer, model_limit=model_limit, cache_dir=str(tmp_path), seed=seed)

    return load


@pytest.fixture
def said(caplog, monkeypatch):
    """What the user is told, even if an earlier test ran a command that took over the logger."""
    monkeypatch.setattr(logging.getLogger("finetune"), "propagate", True)
    caplog.set_level(logging.INFO, "finetune")
    return caplog
