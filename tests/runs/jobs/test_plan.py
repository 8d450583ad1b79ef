"""`finetune plan` on models that take long to trace, and a run of the command that it recommends."""

import re
import shlex

import pytest
import transformers

from finetune import cli
from finetune.commands.plan import command, output, trial
from finetune.flags.command_line import as_flags
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import flags_for, plan_of
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve
from tests.support.runs import history


def planner_for(model, flags):
    return command.planner_for([str(model), *shlex.split(flags)])[0]


def estimate_of(model, flags):
    """Of only the layout that the flags name, which is quick."""
    return planner_for(model, flags).as_given()


def test_a_recommended_command_runs_and_gives_the_result_of_the_users_own(tmp_path):
    flags = [*map(str, flags_for(tmp_path)), "--max_steps", "2"]
    model, given = flags[1], f"{shlex.join(flags[2:])} --deepspeed zero2 --devices 2 --device_type cpu"
    savings = "--gradient_checkpointing --sequence_parallel_size 2 --max_tokens_per_microbatch 256"
    host = (estimate_of(model, f"{given} {savings}").memory.host + 1000) / 0.9e6
    plan = planner_for(model, f"{given} --gradient_accumulation_steps 1 --host_memory {host}MB").plan()
    recommended = output.as_record(plan)["recommended"]["command"]
    assert "--gradient_accumulation_steps" not in recommended
    assert recommended.startswith("deepspeed --num_accelerators 2 --module finetune.clm ")
    assert recommended.endswith(f"{savings} --save_total_limit 2")
    assert run_command(2, "clm", *shlex.split(recommended)[5:], "--output_dir", tmp_path / "planned")[0] == [0, 0]
    assert run_command(1, "clm", *flags, "--output_dir", tmp_path / "own")[0] == [0]
    assert_same_curve(history(tmp_path / "planned"), history(tmp_path / "own"))


def llama(folder, **sizes):
    """Only a config. By default it is that of Llama-3-8B."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256} | sizes
    transformers.LlamaConfig(**sizes, max_position_embeddings=8192).save_pretrained(folder)
    return folder


def table_of(text):
    """Each row's cells. Columns are two spaces apart, or more."""
    rows = [line for line in text.splitlines() if re.match(r"[> ] (No ZeRO|DDP|ZeRO)", line)]
    return [[line[0], *re.split(r"  +", line[2:])] for line in rows]


def test_500k_tokens_get_the_savings_that_they_need_and_the_table_says_so(tmp_path):
    plan = planner_for(
        llama(tmp_path), "--devices 8 --device_memory 80GB --max_length 500000 --rope_scaling yarn"
    ).plan()
    record, text = output.as_record(plan), output.as_text(plan)
    recommended = record["recommended"]
    assert record["parameters"] == 8_030_261_248
    assert recommended.pop("command").endswith(
        "--deepspeed zero3 --gradient_checkpointing --sequence_parallel_size 4 --max_tokens_per_microbatch 500000 "
        "--learning_rate 1e-05 --save_total_limit 2"
    )
    assert recommended in record["layouts"]
    # The rows as the flags give them still come first.
    assert not any(row["fits"] or row["gradient_checkpointing"] for row in record["layouts"][:18])
    (marked,) = (cells for cells in table_of(text) if cells[0] == ">")
    assert (marked[1], marked[-1]) == ("ZeRO-3", "yes with GC, SP 4")
    assert {len(cells) for cells in table_of(text)} == {11}
    assert marked[-2] == f"{recommended['longest']['max_length']:,}"
    # With the state offloaded too, the host fills up before the GPUs do.
    assert [plan.rows[index].longest.is_host_bound for index in (3, 5)] == [False, True]


def test_a_small_host_rules_out_offload_and_the_longest_example_is_the_last_that_fits(tmp_path):
    model = llama(tmp_path, hidden_size=2048, intermediate_size=16384, num_hidden_layers=12, vocab_size=1000)
    plan = planner_for(model, "--device_memory 8GB --max_length 512 --global_batch_size 1").plan()
    text, record = output.as_text(plan), output.as_record(plan)
    assert re.search(r"Full fine-tuning would fit only on a host with (\d\d) GB.* --host_memory \1GB", text), text
    # The host's size is only assumed, so the row may yet fit.
    assert table_of(text)[5][-1] == "host?"
    assert (record["layouts"][5]["fits"], record["layouts"][5]["fits_on_host"]) == (True, False)
    # With room to spare, nothing is sharded or recomputed.
    assert record["recommended"]["command"].endswith("DATA --use_peft --learning_rate 0.0002 --save_total_limit 2")

    longest = record["recommended"]["longest"]
    assert longest["offload_activations"]
    assert "8,192 positions also need --rope_scaling" in text
    for factor, fits in ((1, True), (1.15, False)):
        flags = as_flags(longest | {"max_length": int(factor * longest["max_length"]), "rope_scaling": "linear"})
        assert estimate_of(model, f"--device_memory 8GB --use_peft {shlex.join(flags)}").fits_in_memory == fits


def test_an_assumed_host_does_not_overrule_a_config_and_a_resumed_run_keeps_its_checkpoints(tmp_path):
    model = llama(tmp_path, hidden_size=2048, intermediate_size=65536, num_hidden_layers=4, vocab_size=1000)
    (tmp_path / "run" / "checkpoint-5").mkdir(parents=True)
    flags = "--device_memory 16GB --max_length 64 --global_batch_size 1 --use_peft false --lora_target_modules absent"
    plan = planner_for(model, f"{flags} --deepspeed zero3_offload --output_dir {tmp_path / 'run'}").plan()
    assert output.as_record(plan)["recommended"]["command"].endswith("--train_file YOUR_DATA")
    assert "over 90% of the 32.0 GB that the host is assumed to have" in output.as_text(plan)


def test_the_disk_decides_how_many_checkpoints_are_kept_and_a_background_save_copies_one(tmp_path):
    model, gpus = tiny.save_causal_lm(tmp_path), "--devices 16 --device_memory 80GB --deepspeed zero3"
    plain = estimate_of(model, gpus)
    checkpoint = 12 * plain.method.counts.trainable
    assert plain.disk == (checkpoint, 2, 3 * checkpoint, True)
    tight = estimate_of(model, f"{gpus} --disk_space {2.5 * checkpoint / 1e6}MB --save_in_background")
    assert tight.disk == (checkpoint, 1, 2 * checkpoint, True)
    assert estimate_of(model, f"{gpus} --save_strategy no").disk.total == checkpoint
    assert tight.memory.host - plain.memory.host == pytest.approx(checkpoint / 2)


def test_a_tensor_parallel_rank_keeps_only_its_own_columns_activations(tmp_path):
    model, flags = tiny.save_causal_lm(tmp_path, intermediate_size=1024), "--use_peft --devices 2 --device_memory 80GB"
    sharded, unsharded = estimate_of(model, f"{flags} --tensor_parallel_size 2"), estimate_of(model, flags)
    assert not sharded.method.activations.trials.is_rough
    assert sharded.memory.activations < 0.9 * unsharded.memory.activations


def test_a_recurrent_model_gets_a_rough_plan(tmp_path, capsys, monkeypatch):
    # The real limit takes twenty seconds to reach.
    monkeypatch.setattr(trial, "_MAX_OPERATIONS", 3000)
    transformers.MambaConfig(hidden_size=32, num_hidden_layers=2, vocab_size=100).save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "rule of thumb" in printed
    assert "LoRA, rank" in printed


def test_7_5_billion_parameters_on_64_devices_take_what_the_zero_paper_says(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 124_928}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    flags = "--devices 64 --device_memory 32GB --fp16 --max_length 64"
    replicated = estimate_of(tmp_path, flags)
    assert replicated.method.counts.trainable == pytest.approx(7.5e9, rel=1e-4)
    sharded = [estimate_of(tmp_path, f"{flags} --deepspeed zero{stage}").memory.state for stage in (1, 2, 3)]
    assert [round(sum(state) / 1e9, 1) for state in sharded] == [31.4, 16.6, 1.9]
    # The paper has 16 bytes a parameter there too, but ours hold no 16-bit weights. The layers' come on top.
    in_layers = 32 * 4096 * (4 * 4096 + 3 * 11008)
    assert round((sum(replicated.memory.state) - 2 * in_layers) / 1e9, 1) == 120


def test_a_classifier_is_planned_at_the_length_that_its_job_keeps(tmp_path, capsys):
    transformers.ModernBertConfig(num_hidden_layers=2, max_position_embeddings=2048).save_pretrained(tmp_path / "long")
    assert estimate_of(tmp_path / "long", "--device_memory 80GB").layout.lengths == (2048, 2048)
    short = save_base(tmp_path / "short")
    transformers.AutoTokenizer.from_pretrained(short, model_max_length=24).save_pretrained(short)
    plan = plan_of(capsys, short)
    assert plan["max_length"] == plan["longest_max_length"] == 24


def test_it_says_when_only_another_method_fits_and_when_nothing_does(tmp_path, capsys):
    model = tiny.save_causal_lm(tmp_path, hidden_size=512, intermediate_size=2048)
    hardware = ["--max_length", "16", "--global_batch_size", "1", "--deepspeed", "zero2", "--device_memory"]
    assert cli.main(["plan", str(model), *hardware, "1.75GB"]) == 0
    assert "Full fine-tuning does not fit in any layout" in capsys.readouterr().out
    assert cli.main(["plan", str(model), *hardware, "1GB"]) == 1
    assert "no layout fits, even with" in capsys.readouterr().err
    no_adapters = ["--use_peft", "false", "--lora_target_modules", "absent"]
    assert cli.main(["plan", str(model), *hardware, "80GB", "--disk_space", "1MB", *no_adapters]) == 1
    assert "no layout fits on the disk" in capsys.readouterr().err


def test_a_plan_counts_the_experts_of_a_layer_of_qwen3_30b_in_4_bits(tmp_path):
    sizes = {"num_hidden_layers": 1, "head_dim": 128, "vocab_size": 256, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(
        hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, **sizes
    ).save_pretrained(tmp_path)
    found = estimate_of(tmp_path, "--use_peft --load_in_4bit --device_memory 40GB --max_length 512")
    assert 0.5 < found.memory.state.weights / found.method.counts.frozen < 0.53
