"""Models published in MXFP4 or FP8 load as transformers dequantises them, and are saved plain."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import engines
from engines.models.loading import load_model
from tests.support import families, plain_peft
from tests.support.adapter_jobs import NO_TRIAL, export, fine_tune, read_json

CPU = torch.device("cpu")


def republish(folder, quantise, **quantization_config):
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantise(key, tensor) or {key: tensor}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = read_json(folder / "config.json") | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_mxfp4(folder):
    def quantise(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        return {
            f"{key}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{key}_scales": torch.randint(121, 125, shape, dtype=torch.uint8),
        }

    base = families.save(folder, "gpt_oss", torch.bfloat16)
    return republish(base, quantise, quant_method="mxfp4"), Mxfp4Config(dequantize=True)


def in_fp8(folder, family="qwen3_moe", block=(16, 8), scales_key="_scale_inv"):
    def quantise(key, tensor):
        if not key.endswith("_proj.weight") or "vision" in key:
            return None
        grid = [len(range(0, size, step)) for size, step in zip(tensor.shape, block, strict=True)] if block else ()
        tensors = {key: tensor.to(torch.float8_e4m3fn), key + scales_key: torch.rand(grid) + 0.5}
        return tensors if block else tensors | {key.replace("weight", "activation_scale"): torch.ones(())}

    base = families.save(folder, family, torch.bfloat16)
    return republish(base, quantise, quant_method="fp8", weight_block_size=block), FineGrainedFP8Config(dequantize=True)


KINDS = {
    "mxfp4": in_mxfp4,
    "fp8 in blocks": in_fp8,
    "multimodal, with one scale for each weight": lambda folder: in_fp8(folder, "gemma3", None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_those_of_transformers_and_are_saved_plain(kind, tmp_path):
    base, config = KINDS[kind](tmp_path / "base")
    expected = AutoModelForCausalLM.from_pretrained(base, quantization_config=config).state_dict()
    torch.testing.assert_close(load_model(engines.Pretrained(base), CPU).state_dict(), expected, atol=0, rtol=0)
    run = fine_tune(base, tmp_path / "run", "--learning_rate", 1e-30, *NO_TRIAL)
    assert "quantization_config" not in read_json(run / "config.json")
    assert not [key for key in load_file(run / "model.safetensors") if "scale" in key]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run).state_dict(), expected, atol=1e-20, rtol=0)


def test_an_adapter_on_gpt_oss_merges_into_a_plain_model(tmp_path):
    base, config = in_mxfp4(tmp_path / "base")
    run = fine_tune(base, tmp_path / "run", "--use_peft", *NO_TRIAL)
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge", "--dtype", "fp32"))
    theirs = PeftModel.from_pretrained(plain_peft.base_model(base, quantization_config=config), run)
    torch.testing.assert_close(plain_peft.logits(merged), plain_peft.logits(theirs), atol=1e-4, rtol=1e-4)


def test_the_last_block_may_be_short(tmp_path):
    base, _ = in_fp8(tmp_path, block=(24, 24))
    key, stored = "model.layers.0.self_attn.q_proj.weight", load_file(base / "model.safetensors")
    expected = stored[key].float() * torch.kron(stored[f"{key}_scale_inv"], torch.ones(24, 24))[:32, :32]
    assert torch.equal(load_model(engines.Pretrained(base), CPU).get_parameter(key), expected.bfloat16())


def test_other_ways_of_storing_are_refused(tmp_path):
    base, _ = in_fp8(tmp_path, scales_key="_factor")
    with pytest.raises(engines.UsageError, match="stored in FP8 with no `_scale_inv`"):
        load_model(engines.Pretrained(base), CPU)
    with pytest.raises(engines.UsageError, match="stored quantised, by awq"):
        load_model(engines.Pretrained(republish(base, lambda *_: None, quant_method="awq")), CPU)
