"""What a job warns of at its start, and the record of its flags."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch

from engines.objectives.preference.objective import Preference
from engines.objectives.reward import Reward
from engines.optim import learning_rates
from engines.optim.learning_rates import LearningRates, usual_learning_rate
from finetune import cli
from finetune.jobs.clm.flags import ClmJob
from tests.support import runs, tiny
from tests.support.layouts import deepspeed_config
from tests.support.report_page import Page

POSITIONS = 96


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(40)))
    sizes = {"hidden_size": 264, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = tiny.save_causal_lm(folder / "base", max_position_embeddings=POSITIONS, **sizes)
    (folder / "held_out.txt").write_text("another row")
    rows, held_out = str(folder / "rows.jsonl"), str(folder / "held_out.txt")
    return ["clm", "--model_name_or_path", str(model), "--train_file", rows, "--validation_file", held_out]


def warnings_of(words, flags, folder, capsys):
    quick = ["--bf16", "false", "--sample_answers", "0", "--output_dir", str(folder)]
    assert not cli.main([*words, *quick, *flags.split()])
    return "\n".join(line for line in capsys.readouterr().err.splitlines() if line.startswith("warning"))


def test_unset_flags_are_warned_of_until_they_are_given_and_all_flags_are_recorded(words, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lora = "--use_peft --load_best_model_at_end"
    warned = warnings_of(words, lora, tmp_path / "a", capsys)
    assert re.findall(r"Try (.*?)(?:\.$|,)", warned, re.MULTILINE) == [
        "--learning_rate 2e-4",
        "--global_batch_size 8 --num_train_epochs 6",
        "--eval_steps 0.1",
    ]
    given = f"{lora} --learning_rate 2e-5 --max_steps 1 --eval_steps 1 --lora_r 4 --report_to tensorboard"
    assert not warnings_of(words, given, tmp_path / "b", capsys)

    status = json.loads((tmp_path / "b/run.json").read_text())
    flags = status["flags"]
    assert (flags["model_name_or_path"], flags["train_file"], flags["lora_r"]) == (words[2], [words[4]], 4)
    assert flags["max_length"] == POSITIONS
    (text,) = EventAccumulator(str(tmp_path / "b/runs")).Reload().Tensors("flags/text_summary")
    assert json.loads(text.tensor_proto.string_val[0]) == flags | status["settings"]
    assert not cli.main(["report", f"{tmp_path}/a", f"{tmp_path}/b", "--output_file", f"{tmp_path}/both.html"])
    cells = Page(tmp_path / "both.html").texts("th", "td", "summary")
    row = cells.index("lora_r")
    assert cells[row + 1 : row + 3] == ["16", "4"]
    assert row < cells.index("Those at their defaults") < cells.index("max_length")


def test_a_sharded_model_is_judged_by_its_whole_size(words, tmp_path, capsys, monkeypatch):
    count = sum(tensor.numel() for tensor in runs.weights(Path(words[2])).values())
    monkeypatch.setattr(learning_rates, "_LARGE_IN_FULL", (count, 1e-6))
    (tmp_path / "zero3.json").write_text(json.dumps(deepspeed_config("zero3")))
    flags = f"--deepspeed {tmp_path}/zero3.json --max_steps 1 --global_batch_size 1 --save_steps 0"
    assert "Try --learning_rate 1e-6" in warnings_of(words, flags, tmp_path / "run", capsys)


def test_no_token_or_password_is_recorded():
    url = "https://me:secret@example.invalid/rows.jsonl?signature=secret"
    named = ["--model_name_or_path", "model", "--token", "secret", "--hub_token", "secret", "--validation_file", url]
    with mock.patch.dict(os.environ):
        job = ClmJob.parse([*named, "--streaming", "--datasets", json.dumps({"train_file": url})], "finetune clm")
    assert job.training.job.flags["validation_file"] == ["https://***@example.invalid/rows.jsonl?***"]
    assert "secret" not in json.dumps(job.training.job.flags)


@pytest.mark.parametrize(
    ("room", "flags", "advice"),
    [
        (1.2, "", r"keeps 4 checkpoint.*Free some space"),
        (3.5, "--save_total_limit 3", "Pass --save_total_limit 2"),
        (3.5, "--save_total_limit 2", None),
        (2.5, "--save_only_model", None),
    ],
)
def test_checkpoints_that_will_not_fit_are_warned_of(words, tmp_path, capsys, monkeypatch, room, flags, advice):
    weights = runs.weights(Path(words[2]))
    usage = shutil.disk_usage(tmp_path)._replace(free=room * 12 * sum(tensor.numel() for tensor in weights.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    warned = warnings_of(words, f"--max_steps 7 --save_steps 2 --global_batch_size 1 {flags}", tmp_path, capsys)
    assert re.search(advice, warned) if advice else not warned
    if advice is None:
        assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < usage.free


def test_the_usual_learning_rate_follows_the_model_and_the_job():
    def usual(model, rates=None, has_adapters=False):
        count = sum(parameter.numel() for parameter in model.parameters())
        return usual_learning_rate(rates or LearningRates(), model, count, has_adapters=has_adapters).value

    with torch.device("meta"):
        narrow, large = tiny.causal_lm(), tiny.causal_lm(hidden_size=8192, intermediate_size=65536)
        resnet, vit = timm.create_model("resnet10t"), timm.create_model("vit_tiny_patch16_224", depth=1)
    assert (usual(narrow), usual(narrow, Preference.learning_rates)) == (5e-4, 1e-6)
    assert (usual(large, Reward.learning_rates), usual(large, has_adapters=True)) == (1e-5, 2e-4)
    assert (usual(resnet), usual(vit)) == (1e-3, 2e-5)
    vit.requires_grad_(False).head.requires_grad_(True)
    assert usual(vit) == 1e-3
