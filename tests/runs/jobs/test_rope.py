"""An extended context is trained with, saved with the model, and part of the run's identity."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from engines import Pretrained, UsageError
from engines.models.loading import load_model
from finetune import cli
from tests.support import plain_peft, tiny
from tests.support.adapter_jobs import export, fine_tune, read_json
from tests.support.clm_job import ROOT
from tests.support.reference import token_losses

POSITIONS, LENGTH = 16, 64
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": POSITIONS, "rope_theta": 1e4}
IDS = torch.arange(LENGTH)[None]


@pytest.fixture
def base(tmp_path):
    # With the usual small weights, attention is uniform whatever the RoPE.
    folder = tiny.save_causal_lm(tmp_path / "base", max_position_embeddings=POSITIONS, initializer_range=0.3)
    AutoTokenizer.from_pretrained(folder, model_max_length=POSITIONS).save_pretrained(folder)
    return folder


def command(*words):
    return cli.main([str(word) for word in words])


def test_plain_transformers_gives_the_runs_loss_and_a_resume_needs_the_same_rope(base, tmp_path, capsys):
    """Dynamic scaling follows each example's own length, whatever shares its step."""
    flags = ["--max_length", LENGTH, "--sample_answers", 0, "--chat_template", "plain"]
    with pytest.raises(UsageError, match="--rope_scaling, --rope_theta"):
        fine_tune(base, tmp_path / "run", *flags)
    run = fine_tune(base, tmp_path / "run", *flags, "--rope_scaling", "dynamic")
    capsys.readouterr()
    command("inspect", "clm", "--model_name_or_path", run, "--train_file", tmp_path / "chats.jsonl", *flags, "--json")
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert min(len(row["input_ids"]) for row in rows) > POSITIONS
    loss = torch.cat([token_losses(AutoModelForCausalLM.from_pretrained(run), row) for row in rows]).mean().item()
    assert read_json(run / "all_results.json")["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert AutoConfig.from_pretrained(run / "checkpoint-1").rope_parameters["factor"] == 4
    assert AutoTokenizer.from_pretrained(run).model_max_length == LENGTH
    assert command("generate", run, "--prompt", "x" * 30, "--chat_template", "plain", "--max_new_tokens", 2) == 0
    resume = ["--resume_from_checkpoint", run / "checkpoint-1", "--rope_scaling", "dynamic", "--rope_theta", 2e4]
    with pytest.raises(UsageError, match=r"the model's RoPE was .* --resume_with_changes rope_scaling"):
        fine_tune(base, tmp_path / "other", *flags, *resume)


def test_an_adapter_gets_its_rope_back_here_by_its_card_and_when_merged(base, tmp_path, monkeypatch):
    flags = ["--max_length", LENGTH, "--rope_scaling", "yarn", "--chat_template", "plain", "--sample_answers", 0]
    run = fine_tune(base, tmp_path / "run", *flags, "--use_peft")
    monkeypatch.chdir(tmp_path)
    card, names = (export(run / "checkpoint-2", tmp_path / "adapter") / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    assert (merged.config.rope_parameters, merged.config.max_position_embeddings) == (YARN, LENGTH)
    expected = plain_peft.logits(merged, IDS)
    for model in (load_model(Pretrained(run), torch.device("cpu")), names["model"]):
        torch.testing.assert_close(plain_peft.logits(model, IDS), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain_peft.logits(plain_peft.adapted(base, run), IDS), expected, atol=0.1)


def test_a_reference_model_and_a_reward_model_are_extended_too(base, tmp_path):
    flags = ["--model_name_or_path", base, "--train_file", ROOT / "data/dpo_train.jsonl", "--max_train_samples", 2]
    flags += ["--max_length", 1024, "--rope_scaling", "linear", "--max_steps", 1, "--bf16", "false"]
    reference = ["--ref_model_name_or_path", base, "--sample_answers", 0]
    assert command("dpo", *flags, *reference, "--output_dir", tmp_path / "dpo") == 0
    first = json.loads((tmp_path / "dpo/metrics.jsonl").read_text().splitlines()[0])
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-3)
    assert command("reward", *flags, "--output_dir", tmp_path / "reward") == 0
    assert AutoConfig.from_pretrained(tmp_path / "reward").rope_parameters["factor"] == 64
