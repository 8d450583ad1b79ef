"""Commands for run_clm.py and run_glue.py run as they are, or are told what has no counterpart."""

import dataclasses
import json

import pytest
import torch
import transformers

import engines
from finetune.flags import hf_trainer, parsing
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.clm.flags import ClmJob, parse_clm_job
from tests.support.clm_job import ROOT, flags_for
from tests.support.ranks import run_command
from tests.support.reference import token_losses
from tests.support.runs import contents, history, saved_steps, train_here


def parsed(words):
    return parse_clm_job(f"--model_name_or_path m --train_file f {words}".split(), "finetune clm")


@pytest.mark.parametrize("job", [ClmJob, ClassifyJob])
def test_every_argument_of_the_installed_trainer_has_a_fate(job):
    own = {name for field in parsing.all_options(job) for name in (field.name, *field.metadata["aliases"])}
    theirs = {field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init}
    assert theirs - own - hf_trainer.NAMES == {"local_rank"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--evaluation_strategy no --activation_checkpointing True", "--eval_strategy no --gradient_checkpointing"),
        ("--block_size=64 --per_gpu_train_batch_size 2", "--max_length 64 --per_device_train_batch_size 2"),
        ("--optim adamw_bnb_8bit --warmup_steps 0.1", "--optim adamw_8bit --warmup_ratio 0.1"),
        ("--save_strategy best", "--save_strategy no --metric_for_best_model loss"),
        ("--do_train --do_eval", "--validation_split_percentage 5"),
        ("--do_eval --validation_file v", "--do_train false --validation_file v"),
        ("--push_to_hub False --no_use_fast_tokenizer --label_smoothing_factor 0.0 --data_seed 42 --fsdp=", ""),
        ("--torch_compile True --torch_compile_mode max-autotune --use_liger_kernel True", "--torch_compile"),
        ("--use_mps_device False --past_index -1 --label_names a b", ""),
    ],
)
def test_other_spellings_mean_the_same(theirs, ours):
    assert parsed(theirs) == parsed(ours)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--group_by_length --seed 1 -learning_rate 1e-3", "unknown flag -learning_rate. Did you mean"),
        ("--do_eval --output_dir my run", "'run' belongs to no flag"),
        ("--do_eval maybe", "--do_eval must be true or false"),
    ],
)
def test_a_trainers_flag_does_not_swallow_a_mistake(words, message):
    with pytest.raises(engines.UsageError, match=message):
        parsed(words)


def test_one_error_names_every_flag_that_has_no_counterpart():
    with pytest.raises(engines.UsageError) as raised:
        parsed("--push_to_hub --fsdp full_shard auto_wrap --group_by_length --data_seed 0 --no_keep_linebreaks")
    named = [line.split()[0] for line in str(raised.value).splitlines() if "has no counterpart here: " in line]
    assert named == ["--push_to_hub", "--fsdp", "--data_seed", "--no_keep_linebreaks"]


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
