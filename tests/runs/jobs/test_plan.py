"""`finetune plan` on models that take long to trace, and a run of the command that it recommends."""

import json
import shlex

import pytest
import transformers

from finetune import cli
from finetune.commands.plan import activations
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import flags_for, plan_of
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve
from tests.support.runs import history


def test_a_recommended_command_runs_and_gives_the_result_of_the_users_own(tmp_path, capsys):
    flags = [*map(str, flags_for(tmp_path)), "--max_steps", "2"]
    roomy = plan_of(capsys, flags[1], shlex.join([*flags[2:], "--devices", "2", "--device_type", "cpu"]))
    tight = f"--devices 2 --device_type cpu --host_memory {2 * (roomy['recommended']['peak'] - 1e4) / 0.9e6}MB"
    words = shlex.split(plan_of(capsys, flags[1], f"{shlex.join(flags[2:])} {tight}")["recommended"]["command"])
    assert words[:5] == ["deepspeed", "--num_accelerators", "2", "--module", "finetune.clm"]
    assert words != shlex.split(roomy["recommended"]["command"])
    assert run_command(2, "clm", *words[5:], "--output_dir", tmp_path / "planned")[0] == [0, 0]
    assert run_command(1, "clm", *flags, "--output_dir", tmp_path / "own")[0] == [0]
    assert_same_curve(history(tmp_path / "planned"), history(tmp_path / "own"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The config of 8 billion parameters, and no other file."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, max_position_embeddings=4096).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("hardware", "wanted"),
    [
        ("--devices 8 --device_memory 80GB", "--global_batch_size 32 --deepspeed zero2"),
        (
            "--devices 4 --device_memory 64GB --gradient_accumulation_steps 2",
            "--global_batch_size 64 --deepspeed zero3",
        ),
        ("--device_memory 40GB", "--global_batch_size 32 --deepspeed zero3_offload"),
        ("--device_memory 16GB --host_memory 16GB", "--global_batch_size 32 --use_peft --load_in_4bit"),
    ],
)
def test_it_recommends_the_cheapest_layout_that_fits_from_the_config_alone(hardware, wanted, llama, capsys):
    plan = plan_of(capsys, llama, f"{hardware} --max_length 2048")
    assert plan["parameters"] == 8_030_261_248
    assert wanted in plan["recommended"]["command"]
    assert plan["recommended"]["peak"] < plan["device_memory"]


def test_a_recurrent_model_gets_a_rough_plan(tmp_path, capsys, monkeypatch):
    # The real limit takes twenty seconds to reach.
    monkeypatch.setattr(activations, "_MAX_OPERATIONS", 3000)
    transformers.MambaConfig(hidden_size=32, num_hidden_layers=2, vocab_size=100).save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "rule of thumb" in output
    assert "LoRA, rank" in output


def test_7_5_billion_parameters_on_64_devices_take_what_the_zero_paper_says(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 124_928}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    plan = plan_of(capsys, tmp_path, "--devices 64 --device_memory 32GB --fp16 --max_length 64")
    assert plan["parameters"] == pytest.approx(7.5e9, rel=1e-4)
    replicated, *sharded = (row["state"] for row in plan["layouts"][:4])
    assert [round(state / 1e9, 1) for state in sharded] == [31.4, 16.6, 1.9]
    # The paper has 16 bytes a parameter there too, but ours hold no 16-bit weights. The layers' come on top.
    in_layers = 32 * 4096 * (4 * 4096 + 3 * 11008)
    assert round((replicated - 2 * in_layers) / 1e9, 1) == 120


def test_a_classifier_is_planned_at_the_length_that_its_job_keeps(tmp_path, capsys):
    transformers.ModernBertConfig(num_hidden_layers=2, max_position_embeddings=2048).save_pretrained(tmp_path / "long")
    assert plan_of(capsys, tmp_path / "long", "--device_memory 80GB")["max_length"] == 2048
    short = save_base(tmp_path / "short")
    transformers.AutoTokenizer.from_pretrained(short, model_max_length=24).save_pretrained(short)
    assert plan_of(capsys, short)["max_length"] == 24


def test_it_says_when_only_another_method_fits_and_when_nothing_does(tmp_path, capsys):
    model = tiny.save_causal_lm(tmp_path, hidden_size=512, intermediate_size=2048)
    hardware = ["--max_length", "16", "--global_batch_size", "1", "--deepspeed", "zero2", "--device_memory"]
    assert cli.main(["plan", str(model), *hardware, "1.75GB"]) == 0
    assert "Full fine-tuning does not fit in any layout" in capsys.readouterr().out
    assert cli.main(["plan", str(model), *hardware, "1GB"]) == 1
    assert "no layout fits" in capsys.readouterr().err


def test_a_plan_counts_the_experts_of_a_layer_of_qwen3_30b_in_4_bits(tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "head_dim": 128, "vocab_size": 256, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(
        hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, **sizes
    ).save_pretrained(tmp_path)
    flags = ["--use_peft", "--load_in_4bit", "--device_memory", "40GB", "--max_length", "512", "--json"]
    cli.main(["plan", str(tmp_path), *flags])
    plan = json.loads(capsys.readouterr().out)
    assert 0.5 < plan["recommended"]["weights"] / plan["parameters"] < 0.53
