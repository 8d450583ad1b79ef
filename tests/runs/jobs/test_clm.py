"""`finetune clm`: its flags, its configs, what it leaves and how it refuses."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engines.config.precision import has_fp16
from tests.support.clm_job import ROOT, flags_for, tool
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve, plain_training
from tests.support.runs import history, saved_steps, status

STEPS = ["--max_steps", 3, "--shuffle", "false", "--lr_scheduler_type", "constant"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return flags_for(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(flags):
    """Plain PyTorch, on the examples that `finetune inspect` prints."""
    _, output = run_command(1, "inspect", "clm", *flags, "--json")
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    model = AutoModelForCausalLM.from_pretrained(flags[1])
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4, weight_decay=0)
    return plain_training(model, rows, batch_size=4, epochs=1, make_optimizer=lambda _: adamw, max_norm=1.0)


def test_a_run_leaves_the_documented_files(flags, expected, tmp_path):
    more = ["--validation_file", ROOT / "data/clm_validation.jsonl", "--eval-steps=2", "--save_steps", 2]
    statuses, output = run_command(2, "clm", *flags, *STEPS, *more, "--deepspeed", "zero2", "--output_dir", tmp_path)
    assert statuses == [0, 0]
    lines = history(tmp_path)
    assert_same_curve(lines, expected)
    assert lines[0].keys() == {"step", "epoch", "loss", "grad_norm", "learning_rate", "tokens"}
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 3]
    metrics = json.loads((tmp_path / "all_results.json").read_text())
    assert metrics.keys() >= {"train_runtime", "train_tokens_per_second", "peak_memory_bytes", "eval_perplexity"}
    assert metrics["train_loss"] == pytest.approx(sum(line["loss"] for line in expected) / 3)
    assert (metrics["eval_samples"], status(tmp_path), saved_steps(tmp_path)) == (8, "finished", [2, 3])
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert output.count("step 3/3: loss") == 1
    assert "\r" not in output


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"])
def test_each_bundled_config_matches_plain_pytorch_and_calls_no_compiler(name, flags, expected, tmp_path):
    for program in ("c++", "g++", "gcc", "cc", "clang++", "nvcc", "ninja"):
        tool(tmp_path / "bin", program, f"echo $0 >> {tmp_path}/called; exit 1")
    traps = {"PATH": tmp_path / "bin", "CXX": "c++", "TORCH_EXTENSIONS_DIR": tmp_path / "built"}
    more = ["--deepspeed", name, "--output_dir", tmp_path / "run"]
    assert run_command(2, "clm", *flags, *STEPS, *more, env=traps)[0] == [0, 0]
    assert_same_curve(history(tmp_path / "run"), expected)
    assert not (tmp_path / "called").exists()
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize(
    "name",
    [
        "FastChat__deepspeed_config_s2",
        "LLaMA-Factory__ds_z0_config",
        "LLaMA-Factory__ds_z2_offload_config",
        "LLaMA-Factory__ds_z3_config",
        "axolotl__zero1",
        "axolotl__zero3_bf16_cpuoffload_all",
        "transformers__ds_config_zero2",
        "transformers__ds_config_zero3",
    ],
)
def test_other_projects_configs_work_as_they_are(name, shared_data, flags, expected, tmp_path):
    config = ["--deepspeed", shared_data / "launch_configs" / f"{name}.json", "--bf16", "bf16" in name]
    # WarmupLR starts at its minimum, which makes it the constant learning rate of the other runs.
    schedule = ["--warmup_lr_init", 1e-3]
    assert run_command(2, "clm", *flags, *STEPS, *config, *schedule, "--output_dir", tmp_path)[0] == [0, 0]
    assert_same_curve(history(tmp_path), expected, 0.02 if "bf16" in name else 1e-5)


def test_a_jsons_own_optimizer_and_batch_and_a_yaml_file_are_honoured(flags, expected, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-4}}
    config = {"zero_optimization": {"stage": 1}, "optimizer": optimizer, "train_micro_batch_size_per_gpu": 2}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    (tmp_path / "run.yaml").write_text(f"deepspeed: {tmp_path}/ds.json\nmax_steps: 99\nbf16: no\nmax-length: 256\n")
    given = [*flags[:6], *STEPS, "--config", tmp_path / "run.yaml", "--output_dir", tmp_path / "run"]
    assert run_command(2, "clm", *given)[0] == [0, 0]
    assert_same_curve(history(tmp_path / "run"), expected)


def refusal(*argv, ranks=1):
    statuses, output = run_command(ranks, "clm", *argv)
    assert statuses == [2] * ranks
    assert "Traceback" not in output
    (line,) = [line for line in output.splitlines() if "error: " in line]
    return line


def test_one_message_names_every_conflict_before_any_weights_load(flags, tmp_path):
    weightless = shutil.copytree(flags[1], tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    config = tmp_path / "ds.json"
    content = {"gradient_clipping": 0.5, "train_batch_size": 16, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
    config.write_text(json.dumps(content))
    more = ["--model_name_or_path", weightless, "--max_grad_norm", 1, "--output_dir", tmp_path / "run"]
    line = refusal(*flags, *more, "--deepspeed", config, ranks=2)
    assert f"train_batch_size in {config} is 16, but --global_batch_size is 4" in line
    assert f"gradient_clipping in {config} is 0.5, but --max_grad_norm is 1.0" in line
    assert f"optimizer.params.lr in {config} is 0.1, but --learning_rate is 0.001" in line


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--lerning_rate", 1], "unknown flag --lerning_rate. Did you mean --learning_rate?"),
        (["--learning_rate", "fast"], "--learning_rate must be a number, not 'fast'"),
        (["--global_batch_size", 0], "--global_batch_size must be at least 1, not 0"),
        (["--min_lr", 1], "--min_lr 1.0 is above the peak"),
        (["--train_file", "absent.jsonl"], "absent.jsonl"),
        (["--model_name_or_path", "./absent"], "--model_name_or_path ./absent: no such folder"),
        (["--deepspeed", "zero4"], "no such file. The bundled configs are zero1"),
        (["--deepspeed", ROOT / "Makefile"], "is not valid JSON"),
        (["--config", "absent.yaml"], "--config absent.yaml: No such file"),
        (["--resume_from_checkpoint", "absent"], "--resume_from_checkpoint absent: no such folder"),
        (["--per_device_train_batch_size", 3, "--gradient_accumulation_steps", 2], "--global_batch_size is 4, but"),
        pytest.param(
            ["--fp16"],
            "--fp16 asks for fp16, which this CPU lacks",
            marks=pytest.mark.skipif(has_fp16(torch.device("cpu")), reason="this CPU has fp16"),
        ),
    ],
)
def test_a_users_mistake_exits_2_with_one_line_and_leaves_nothing(more, message, flags, tmp_path):
    assert message in refusal(*flags, *more, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_optimization": True}, "must be an object, not true"),
        ({"optimizer": {"type": "AdamW", "params": None}}, "optimizer.params in"),
        ({"optimizer": {"type": "AdamW", "params": {"betas": 0.9}}}, "must be a list, not 0.9"),
        ({"optimizer": {"type": "SGD", "params": {"momentum": -1}}}, "Invalid momentum"),
        ({"gradient_predivide_factor": 4}, "is not supported"),
    ],
)
def test_a_malformed_deepspeed_json_exits_2(content, message, flags, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    assert message in refusal(*flags, "--deepspeed", tmp_path / "ds.json", "--output_dir", tmp_path / "run")


def test_a_named_model_with_no_data_is_never_run_on_the_sample(flags):
    assert "a model is named, but no data" in refusal(*flags[:2], ranks=2)


def test_the_base_models_folder_is_never_overwritten(flags):
    assert "holds another run (model.safetensors)" in refusal(*flags, "--output_dir", flags[1], ranks=2)


def test_a_recipe_that_seems_to_count_packed_rows_gets_a_warning(flags, tmp_path):
    run_config = ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2, "--packing", "--max_steps", 1]
    _, output = run_command(1, "clm", *flags[:8], *run_config, "--output_dir", tmp_path)
    assert "TRL and Axolotl count packed rows" in output
