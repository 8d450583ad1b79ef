"""Commands for run_clm.py and run_glue.py run as they are, or are told what has no counterpart."""

import json

import pytest
import torch
import transformers

from finetune.jobs.clm.flags import ClmJob
from tests.support.clm_job import ROOT, flags_for
from tests.support.ranks import run_command
from tests.support.reference import token_losses
from tests.support.runs import contents, history, saved_steps, train_here


def test_a_run_clm_command_trains_and_overwrites_without_losing_anything(tmp_path):
    model, run = flags_for(tmp_path)[1], tmp_path / "run"
    arguments = {"model_name_or_path": str(model), "train_file": str(ROOT / "LICENSE"), "output_dir": str(run)}
    arguments |= {"do_train": True, "do_eval": True, "overwrite_output_dir": True, "block_size": 32, "fsdp": []}
    arguments |= {"max_train_samples": 12, "per_device_train_batch_size": 4, "num_train_epochs": 2, "hub_token": None}
    arguments |= {"evaluation_strategy": "epoch", "save_strategy": "epoch", "logging_first_step": True}
    arguments["file_format"] = "text"
    (tmp_path / "args.json").write_text(json.dumps(arguments, indent="\t"))
    statuses, output = run_command(1, "clm", tmp_path / "args.json")
    assert statuses == [0]
    assert output.count("without effect: logging_first_step in") == 1
    assert "add: --learning_rate 5e-5 --lr_scheduler_type linear --warmup_ratio 0\n" in output
    assert saved_steps(run) == [line["step"] for line in history(run) if "eval_loss" in line] == [3, 6]

    first, again = contents(run), ["--config", tmp_path / "args.json", "--save_strategy", "no", "--max_steps", 1]
    (run / "vocab_notes.txt").write_text("mine")
    inputs = (["--model_name_or_path", run], ["--model_name_or_path", run / "checkpoint-3"], ["--tokenizer_name", run])
    for refused in (*inputs, ["--min_lr", 1], ["--do_train", "false", "--pipeline_layers", 1, 1]):
        assert run_command(1, "clm", *again, *refused)[0] == [2]
    assert not (run / "set-aside").exists()
    assert run_command(2, "clm", *again)[0] == [0, 0]
    (aside,) = (run / "set-aside").iterdir()
    assert contents(aside) == first
    assert (saved_steps(run), history(run)[-1]["step"], (run / "vocab_notes.txt").read_text()) == ([], 1, "mine")


def test_short_documents_are_compared_with_run_clms_blocks_until_they_are_joined(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "{number:04}"}}\n' for number in range(100)))
    words = [*flags_for(tmp_path)[:2], "--train_file", tmp_path / "one.jsonl", "--block_size", 50, "--max_steps", 1]
    words += ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 4, "--sample_answers", 1]
    streams = ["--train_file", tmp_path / "two.jsonl", "--train_weights", 1, 1, "--streaming"]
    _, output = run_command(1, "inspect", "clm", *words, *streams)
    assert "two: Each document is an example here, with 5 tokens on average" in output
    assert output.count("A step has only 10% of the tokens that blocks of 50 would") == 2
    for name, more in (("cached", []), ("streamed", streams)):
        statuses, output = run_command(1, "clm", *words, *more, "--group_texts", "--output_dir", tmp_path / name)
        assert statuses == [0]
        assert "A step has" not in output
        assert json.loads((tmp_path / name / "sample_answers.json").read_text())["samples"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        *((flags, True) for flags in ("--block_size 8", "--block-size=8", "--config run.yaml", "--do_train")),
        *((flags, False) for flags in ("", "--do_train --max_length 8", "--block_size 8 --group_texts false")),
    ],
)
def test_only_a_command_for_run_clm_expects_blocks(tmp_path, monkeypatch, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text("block_size: 8")
    job = ClmJob.parse(f"--model_name_or_path base --train_file a.txt {flags}".split(), "finetune clm")
    assert job.expects_blocks is expected


def test_do_eval_alone_gives_the_loss_of_plain_pytorch_and_trains_nothing(tmp_path):
    model, data = flags_for(tmp_path)[1], ROOT / "data/clm_validation.jsonl"
    _, output = run_command(1, "inspect", "clm", "--model_name_or_path", model, "--train_file", data, "--json")
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = torch.cat([token_losses(plain, row) for row in rows]).mean().item()
    words = ["--model_name_or_path", model, "--validation_file", data, "--do_eval", "--bf16", "False"]
    assert run_command(2, "clm", *words, "--output_dir", tmp_path / "run")[0] == [0, 0]
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"all_results.json", "report.html", "run.json"}
    assert json.loads((tmp_path / "run/all_results.json").read_text())["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_strategies_no_leave_only_the_last_evaluation(tmp_path):
    settings = {"eval_strategy": "no", "eval_steps": 1, "save_strategy": "no", "save_minutes": 1e-9}
    train_here(tmp_path, extras={"eval_data": [{"input_ids": [1, 2]}]}, **settings)
    assert (saved_steps(tmp_path), [line["step"] for line in history(tmp_path) if "eval_loss" in line]) == ([], [8])
