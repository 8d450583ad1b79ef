"""A model named by `Pretrained` is read a shard at a time, and saved as transformers would save it."""

import ctypes
import json
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import engines
from engines.system.memory import peak_memory_bytes
from tests.support import tiny
from tests.support.layouts import ZERO, train_on
from tests.support.parity import LR, ONE_EPOCH, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, plain_training, sgd
from tests.support.runs import weights

NAMES = ["llama_tied", "qwen", "gpt2", "gpt_neox", "gemma", "mixtral"]
IDS = [[5, 9, 200, 31, 7, 7, 64, 100, 3]]
LOGITS_IN_PLAIN_TRANSFORMERS = f"""
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    print(json.dumps(model(torch.tensor({IDS})).logits.tolist()))
assert "engines" not in sys.modules and "deepspeed" not in sys.modules
"""


def from_folder(base, folder, settings=None):
    json_says_no = {"zero_optimization": ZERO["zero3"] | {"stage3_gather_16bit_weights_on_model_save": False}}
    settings = PLAIN | {"deepspeed": json_says_no, "output_dir": folder, "max_shard_megabytes": 0.05} | (settings or {})
    return train_on("zero3", engines.Pretrained(base), tiny.rows(6), **settings).history


def test_a_model_from_zero3_gives_the_same_logits_in_a_new_process_with_plain_transformers(tmp_path):
    expected = []
    for name in NAMES:
        base = tiny.save_causal_lm(tmp_path / "bases" / name, name)
        history, _ = on_ranks(2, from_folder, base, tmp_path / name, ONE_EPOCH)
        model = AutoModelForCausalLM.from_pretrained(base)
        assert_same_curve(history, plain_training(model, tiny.rows(6), batch_size=4, epochs=1, make_optimizer=sgd(LR)))
        assert weights(tmp_path / name).keys() == weights(base).keys()
        expected.append(model(torch.tensor(IDS)).logits)
    command = [sys.executable, "-c", LOGITS_IN_PLAIN_TRANSFORMERS, *NAMES]
    lines = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=300).stdout.splitlines()
    torch.testing.assert_close([torch.tensor(json.loads(line)) for line in lines], expected, atol=1e-5, rtol=0)


def test_the_final_model_has_the_base_models_dtype_and_a_checkpoint_has_fp32(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", dtype=torch.bfloat16)
    on_ranks(2, from_folder, base, tmp_path / "run", {"save_steps": 4})
    final, master = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("run", "run/checkpoint-4"))
    assert (final.dtype, master.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(final.lm_head.weight, master.lm_head.weight.bfloat16(), atol=0, rtol=0)


def growth_of_memory(small, large):
    # With this threshold (M_MMAP_THRESHOLD) glibc gives freed tensors back, so what is resident is what is held.
    ctypes.CDLL(None).mallopt(-3, 2**16)
    zero = ZERO["zero3"] | {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    settings = engines.Settings(bf16=False, deepspeed={"zero_optimization": zero})
    engines.evaluate(engines.Pretrained(small), tiny.rows(3), settings)
    before = psutil.Process().memory_info().rss
    engines.evaluate(engines.Pretrained(large), tiny.rows(3), settings)
    return peak_memory_bytes(torch.device("cpu")) - before


def test_under_zero3_no_rank_ever_holds_the_whole_model(tmp_path):
    """An evaluation loads a model as training does, and has no optimizer state to hide its size behind."""
    small = tiny.save_causal_lm(tmp_path / "small")
    large = tiny.save_causal_lm(tmp_path / "large", hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    size = (large / "model.safetensors").stat().st_size
    assert max(on_ranks(3, growth_of_memory, small, large)) < 0.6 * size


def test_a_tensor_that_the_files_lack_is_an_error_and_not_a_random_start(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(engines.UsageError, match=r"lacks 1 of the model's tensors, such as model.layers.1.mlp.up_proj"):
        on_ranks(2, from_folder, base, tmp_path / "run")
    assert not (tmp_path / "run").exists()
