"""Adapters train as they do with plain peft in a plain PyTorch loop, on every layout."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import plain_peft, tiny
from tests.support.adapter_runs import LR, PLAIN, ROWS, trained
from tests.support.layouts import LAYOUTS, train_on
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd

# A token that the rows use, and one that only the output layer meets.
TOKENS = (ROWS[0]["input_ids"][3], 258)


def check(layout, folder, name="llama", ranks=2, lora=None, bits=None, **settings):
    """The plain loop starts from the weights that one device draws, which a step at learning rate 0 keeps."""
    base, lora = tiny.save_causal_lm(folder / "base", name), lora or {}
    trained("ddp", base, folder / "start", lora, bits, {"learning_rate": 0, "max_steps": 1})
    model = plain_peft.adapted(base, folder / "start", bits)
    if bits != 8:
        unadapted = plain_peft.logits(plain_peft.base_model(base, bits))
        torch.testing.assert_close(plain_peft.logits(model), unadapted, atol=1e-6, rtol=0)
    expected = plain_training(model, ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR))
    for history, metrics in on_ranks(ranks, trained, layout, base, folder / "run", lora, bits, settings):
        assert_same_curve(history, expected)
        assert metrics["trainable_parameters"] == model.get_nb_trainable_parameters()[0]
    assert_same_weights(plain_peft.saved_weights(folder / "run"), plain_peft.adapter_weights(model))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "zero0"])
def test_lora_with_activation_checkpointing_matches_plain_peft(layout, tmp_path):
    check(layout, tmp_path, "llama_tied", gradient_checkpointing=True, packing=True, fused_loss=True)


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("gpt2", {"use_dora": True, "use_rslora": True}),
        ("llama_tied", {"token_ids": TOKENS}),
        ("llama", {"token_ids": TOKENS, "use_dora": True, "target_modules": ("q_proj", "mlp.up_proj")}),
        ("llama_tied", {"modules_to_save": ("lm_head", "norm")}),
        ("llama", {"target_modules": ("embed_tokens", "lm_head", "v_proj")}),
        ("mixtral", {}),
    ],
    ids=["dora", "tied rows", "untied rows", "whole modules", "embeddings", "experts"],
)
def test_every_kind_of_adapter_matches_plain_peft(name, lora, layout, tmp_path):
    check(layout, tmp_path, name, lora=lora, gradient_checkpointing=layout == "zero3")


@pytest.mark.parametrize(
    ("bits", "layout", "name", "lora"),
    [
        (4, "ddp", "gpt2", {}),
        (4, "zero1", "llama", {"use_dora": True}),
        (4, "zero2", "llama_tied", {"target_modules": ("q_proj",)}),
        (4, "zero3", "llama", {}),
        (8, "zero2", "llama", {}),
        (8, "zero3", "gpt2", {}),
    ],
)
def test_a_quantised_base_matches_transformers_with_bitsandbytes(bits, layout, name, lora, tmp_path):
    check(layout, tmp_path, name, lora=lora, bits=bits, gradient_checkpointing=True)


@pytest.mark.parametrize(("layout", "bits"), [("ddp", None), ("zero3", None), ("ddp", 4), ("zero2", 4), ("zero2", 8)])
def test_bf16_follows_fp32(layout, bits, tmp_path):
    base, lora = tiny.save_causal_lm(tmp_path / "base", dtype=torch.bfloat16), {"token_ids": TOKENS}
    expected, _ = trained("ddp", base, tmp_path / "fp32", lora, bits, {})
    ((history, _),) = on_ranks(1, trained, layout, base, tmp_path / "bf16", lora, bits, {"bf16": True})
    assert_same_curve(history, expected, tolerance=0.02)


def callers_model(base, bits):
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    model = get_peft_model(plain_peft.base_model(base, bits), config, adapter_name="mine")
    model.get_base_model().model.norm.weight.requires_grad_(True)
    return model


def trained_callers(layout, base, folder, bits):
    model = callers_model(base, bits)
    result = train_on(layout, model, ROWS, {"eval_data": ROWS[:2]}, output_dir=folder, eval_steps=1, **PLAIN)
    assert result.model is model
    return result.history, plain_peft.logits(model), result.metrics["total_parameters"]


@pytest.mark.parametrize(("layout", "bits"), [("ddp", 4), ("zero2", 4), ("zero1", 8), ("zero3", None)])
def test_a_callers_peft_model_trains_and_its_folder_loads_with_peft(layout, bits, tmp_path):
    """The caller has also unfrozen a norm, which PEFT's own save would lose."""
    base = tiny.save_causal_lm(tmp_path / "base")
    model = callers_model(base, bits)
    expected = plain_training(model, ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR))
    close = functools.partial(torch.testing.assert_close, atol=1e-2 if bits == 8 else 1e-5, rtol=0)
    for history, logits, parameters in on_ranks(2, trained_callers, layout, base, tmp_path / "run", bits):
        assert_same_curve(history, expected)
        close(logits, plain_peft.logits(model))
        assert parameters == model.get_nb_trainable_parameters()[1]
    torch.testing.assert_close(plain_peft.logits(plain_peft.adapted(base, tmp_path / "run", bits)), logits)
