"""A small run that crosses epochs, and ways to stop it, resume it and compare it."""

import json
import os
import signal

import torch
from safetensors.torch import load_file

import engines
from tests.support import tiny
from tests.support.layouts import train_on

# Ten rows at four a step: an epoch has three steps, and its last is short.
RUN = {"global_batch_size": 4, "max_steps": 8, "learning_rate": 1e-2, "warmup_steps": 2, "weight_decay": 0.1}
RUN |= {"adam_epsilon": 1e-4, "max_tokens_per_microbatch": 40, "save_steps": 2}
AUTO = {"resume_from_checkpoint": "auto"}


class Signal(engines.Callback):
    """Sends a signal to one rank, or to all, after a step."""

    def __init__(self, step, number=signal.SIGTERM, rank=None):
        self.step, self.number, self.rank = step, number, rank

    def on_step(self, record, model):
        if record["step"] == self.step and self.rank in (None, int(os.environ.get("RANK", 0))):
            os.kill(os.getpid(), self.number)


def train(layout, folder, settings=None, extras=None, model="llama_tied", rows=None):
    """Call this on every rank. Gives the final metrics."""
    settings = RUN | {"output_dir": folder} | (settings or {})
    return train_on(layout, model, tiny.rows(10) if rows is None else rows, extras, **settings).metrics


def train_here(folder, *, model="llama_tied", rows=None, extras=None, **settings):
    """On one device, in this process."""
    return train("ddp", folder, settings, extras, model, rows)


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def weights(folder):
    found = {key: tensor for path in folder.glob("model*.safetensors") for key, tensor in load_file(path).items()}
    assert found, f"{folder} holds no weights"
    return found


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


def assert_identical(folder, expected):
    """The same lines of metrics.jsonl, and the same weights to the last bit."""
    assert history(folder) == history(expected)
    torch.testing.assert_close(weights(folder), weights(expected), atol=0, rtol=0)
