"""What `finetune plan` recommends, and what it refuses."""

import json

import pytest
import transformers

from finetune import cli
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import plan_of
from tests.support.images import save_model


@pytest.mark.parametrize(
    ("save", "job"), [(tiny.save_causal_lm, "clm"), (save_base, "classify"), (save_model, "vision")]
)
def test_only_the_model_has_to_be_named(save, job, tmp_path, capsys):
    assert cli.main(["plan", str(save(tmp_path / "model"))]) == 0
    output = capsys.readouterr().out
    assert f"finetune {job} --model_name_or_path" in output
    assert "rule of thumb" not in output


def test_a_classifier_is_planned_at_the_length_that_its_job_keeps(tmp_path, capsys):
    transformers.ModernBertConfig(num_hidden_layers=2, max_position_embeddings=2048).save_pretrained(tmp_path / "long")
    assert plan_of(capsys, tmp_path / "long", "--device_memory 80GB")["max_length"] == 2048
    short = save_base(tmp_path / "short")
    transformers.AutoTokenizer.from_pretrained(short, model_max_length=24).save_pretrained(short)
    assert plan_of(capsys, short)["max_length"] == 24


def test_adapters_that_fit_no_layer_are_left_out_of_the_plan(tmp_path, capsys):
    model = tiny.save_causal_lm(tmp_path)
    assert cli.main(["plan", str(model), "--use_peft", "false", "--lora_target_modules", "absent"]) == 0
    assert "LoRA, rank" not in capsys.readouterr().out


def test_it_says_when_only_another_method_fits_and_when_nothing_does(tmp_path, capsys):
    model = tiny.save_causal_lm(tmp_path, hidden_size=512, intermediate_size=2048)
    hardware = ["--max_length", "16", "--global_batch_size", "1", "--deepspeed", "zero2", "--device_memory"]
    assert cli.main(["plan", str(model), *hardware, "1.75GB"]) == 0
    assert "Full fine-tuning does not fit in any layout" in capsys.readouterr().out
    assert cli.main(["plan", str(model), *hardware, "1GB"]) == 1
    assert "no layout fits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device_memory lots", "--device_memory must be a size"),
        ("--devices 9 --device_memory 80GB", "do not divide evenly among 2 machines"),
        ("--device_memroy 80GB", "Did you mean --device_memory?"),
        ("--max_length 5000", "more than the model's 4096 positions"),
        ("--tensor_parallel_size 2", "not tensor or pipeline parallelism"),
    ],
)
def test_a_mistake_exits_2(flags, message, tmp_path, capsys):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_plan_counts_the_experts_of_a_layer_of_qwen3_30b_in_4_bits(tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "head_dim": 128, "vocab_size": 256, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(
        hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, **sizes
    ).save_pretrained(tmp_path)
    flags = ["--use_peft", "--load_in_4bit", "--device_memory", "40GB", "--max_length", "512", "--json"]
    cli.main(["plan", str(tmp_path), *flags])
    plan = json.loads(capsys.readouterr().out)
    assert 0.5 < plan["recommended"]["weights"] / plan["parameters"] < 0.53
