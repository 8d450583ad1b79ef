"""Uploads through huggingface_hub, to a stand-in for the hub on the loopback interface."""

import shlex

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

from finetune import cli
from finetune.jobs import JOBS
from tests.support import hub_server, stand_ins
from tests.support.clm_job import flags_for
from tests.support.hosts import free_port
from tests.support.hub_server import READ_TOKEN, WRITE_TOKEN, Repo
from tests.support.ranks import on_ranks


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_server.serving() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield server


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*flags_for(tmp_path_factory.mktemp("base")), "--max_steps", 1, "--sample_answers", 0]


@pytest.fixture(scope="module")
def train(flags):
    return lambda *more: _run("clm", *flags, *more)


def _run(*words):
    return cli.main(list(map(str, words)))


def _run_against(url, *words):
    """A rank has imported huggingface_hub before it gets its variables."""
    constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET = url, False, True
    return _run(*words)


def test_a_run_uploads_its_model_and_card_privately_and_nothing_else(hub, train, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    run = tmp_path / "runs/support"
    assert train("--output_dir", run, "--push_to_hub", "--hub_token", WRITE_TOKEN, "--hub_strategy", "end") == 0
    repo = hub.repos["spoke/support"]
    files = repo.branches["main"]
    assert repo.private
    assert sorted(files) == [
        *("README.md", "chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    ]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    downloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(downloaded[name], tensor) for name, tensor in load_file(run / "model.safetensors").items())
    assert b'"spoke/support"' in files["README.md"]
    assert str(tmp_path.parent).encode() not in b"".join(files.values())
    assert list(run.parent.iterdir()) == [run]
    assert not any(WRITE_TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        (None, "support", "needs a token"),
        ("hf_expired", "support", "HTTP 401"),
        (READ_TOKEN, "support", "HTTP 403"),
        (READ_TOKEN, "spoke/private", "read access only"),
        (WRITE_TOKEN, "rim/support", "HTTP 403"),
        (WRITE_TOKEN, "spoke/public", "--hub_private_repo false"),
        (WRITE_TOKEN, "my model", "cannot name a repository"),
    ],
)
def test_rights_are_checked_before_training(hub, train, tmp_path, monkeypatch, capsys, token, name, message):
    hub.repos |= {"spoke/private": Repo(private=True), "spoke/public": Repo(private=False)}
    monkeypatch.delenv("HF_TOKEN") if token is None else monkeypatch.setenv("HF_TOKEN", token)
    assert train("--output_dir", tmp_path / "run", "--push_to_hub", "--hub_model_id", name) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("job", [job.name for job in JOBS])
def test_every_job_checks_the_rights_before_it_reads_anything(hub, job, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    inputs = ["--model_name_or_path", tmp_path, *stand_ins.DATA[job]]
    assert _run(job, *inputs, "--output_dir", tmp_path / "run", "--push_to_hub") == 2
    assert "could not be uploaded to run (HTTP 403" in capsys.readouterr().err


def test_two_ranks_upload_once_and_so_does_the_finished_run_when_it_is_resumed(hub, flags, tmp_path):
    run = tmp_path / "run"
    assert on_ranks(2, _run_against, hub.url, "clm", *flags, "--output_dir", run, "--push_to_hub") == [0, 0]
    assert _run("clm", "--output_dir", run, "--resume_from_checkpoint", "auto", "--hub_model_id", "again") == 0
    for repo in (hub.repos["spoke/run"], hub.repos["spoke/again"]):
        assert repo.commits == 1
        assert repo.branches["main"]["model.safetensors"] == (run / "model.safetensors").read_bytes()


def test_a_hub_that_cannot_be_reached_is_reported_before_training(hub, train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert train("--output_dir", tmp_path / "run", "--push_to_hub") == 2
    assert constants.ENDPOINT in capsys.readouterr().err


def test_a_failed_upload_loses_nothing_and_prints_the_command_that_repeats_it(hub, train, tmp_path, capsys):
    hub.is_full, run = True, tmp_path / "run"
    flags = ["--hub_model_id", "spoke/open", "--hub_private_repo", "false", "--hub_revision", "trial"]
    assert train("--output_dir", run, "--push_to_hub", *flags) == 1
    error = capsys.readouterr().err
    assert "Storage limit reached" in error
    hub.is_full = False
    assert _run(*shlex.split(error.splitlines()[-1])[1:]) == 0
    repo = hub.repos["spoke/open"]
    assert not repo.private and not repo.branches["main"]
    assert repo.branches["trial"]["model.safetensors"] == (run / "model.safetensors").read_bytes()


def test_an_export_replaces_the_model_that_was_there_and_no_other_file(hub, train, tmp_path):
    assert train("--output_dir", tmp_path / "run", "--use_peft") == 0
    others = {"LICENSE": b"text", "onnx/config.json": b"{}", "small.gguf": b"GGUF"}
    hub.repos["spoke/lora"] = Repo(True, {"main": dict(others)})
    files = hub.repos["spoke/lora"].branches["main"]
    assert _run("export", tmp_path / "run", "--hub_model_id", "lora") == 0
    assert "adapter_config.json" in files
    assert _run("export", tmp_path / "run", "--hub_model_id", "lora", "--merge", "--output_dir", tmp_path / "out") == 0
    assert files == others | {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
