"""Sequence parallelism with what plain PyTorch has no equal of, against the same run without it; and from a command."""

import json

import torch
from transformers import AutoModelForCausalLM

from finetune import cli
from tests.support import adapter_runs, tiny
from tests.support.clm_job import ROOT, flags_for
from tests.support.layouts import train_on
from tests.support.model_parallel import SEQUENCE
from tests.support.parity import PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve
from tests.support.stock_configs import PER_LAYER_INPUTS, WINDOW, config_of


def gemma3n():
    sizes = WINDOW | PER_LAYER_INPUTS | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": tiny.VOCABULARY}
    torch.manual_seed(0)
    config = config_of("gemma3n_text", **sizes, activation_sparsity_pattern=[0.0, 0.0], pad_token_id=0)
    return AutoModelForCausalLM.from_config(config)


def trained(layout, model, folder, **settings):
    return train_on(layout, model, tiny.rows(7), output_dir=folder, **PLAIN | {"max_steps": 1} | settings).history


def curves(base, folder, settings):
    with_router_loss = tiny.causal_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.1)
    return {
        "qlora": adapter_runs.trained("zero3", base, folder / "qlora", {}, 4, settings | {"max_steps": 1})[0],
        # Its gradient is NaN at a zero embedding, which its padding token has.
        "gemma3n": trained("ddp", gemma3n(), folder / "gemma3n", **settings),
        # DeepSpeed has another optimizer for this, which reads the groups in a way of its own.
        "bf16": trained("zero1", "llama", folder / "bf16", bf16=True, **settings),
        "router": trained("ddp", with_router_loss, folder / "router", **settings),
    }


def without_and_with_slices(base, folder):
    return curves(base, folder / "whole", {}), curves(base, folder / "sliced", SEQUENCE)


def test_slices_follow_the_curve_of_complete_rows(tmp_path):
    (whole, sliced), _ = on_ranks(2, without_and_with_slices, tiny.save_causal_lm(tmp_path / "base"), tmp_path)
    # The router's loss is each slice's own. It adds 0.2 to a loss of 5.6, so its absence would show.
    for name, tolerance in {"qlora": 1e-5, "gemma3n": 1e-5, "bf16": 5e-3, "router": 5e-3}.items():
        assert_same_curve(sliced[name], whole[name], tolerance)


def commands(flags, folder):
    pairs = ["--model_name_or_path", folder / "base", "--train_file", ROOT / "data/dpo_train.jsonl", "--max_steps", 1]
    pairs += ["--max_train_samples", 2, "--max_length", 2000]
    arguments = {"clm": [*flags, "--max_steps", 1, "--deepspeed", "zero2"], "dpo": pairs, "reward": pairs}
    return [
        cli.main([job, *map(str, own), "--sequence_parallel_size", "2", "--output_dir", str(folder / job)])
        for job, own in arguments.items()
    ]


def test_clm_and_dpo_take_the_flag_and_another_job_refuses_it(tmp_path, capsys):
    assert on_ranks(2, commands, flags_for(tmp_path), tmp_path) == [[0, 0, 2]] * 2
    assert "--sequence_parallel_size is only for the clm and dpo jobs" in capsys.readouterr().out
    layouts = [json.loads((tmp_path / job / "run.json").read_text())["layout"] for job in ("clm", "dpo")]
    assert layouts == ["ZeRO-2 on 2 ranks (2 sequence slices)", "DDP on 2 ranks (2 sequence slices)"]
