"""Fused experts under adapters and in few bits, against plain peft and bitsandbytes."""

import json
import re

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

import engines
from engines.models import quantised
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.models.loading import load_model
from engines.models.source import materialise
from tests.support import families, plain_peft, tiny
from tests.support.adapter_jobs import NO_TRIAL, export, fine_tune, read_json
from tests.support.adapter_runs import LR, PLAIN
from tests.support.layouts import train_on
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd

CPU = torch.device("cpu")
USUAL = ("gate_proj", "up_proj", "down_proj")
ROWS = tiny.rows(8)


def source_of(base, targets, bits=None, **lora):
    return Adapted(engines.Pretrained(base), Lora(r=2, lora_alpha=4, target_modules=targets, **lora), bits)


def trained(layout, base, folder, targets, bits, settings):
    fast_paths = {"packing": False, "fused_loss": False}
    return train_on(
        layout, source_of(base, targets, bits), ROWS, output_dir=folder, **PLAIN | fast_paths | settings
    ).history


@pytest.mark.parametrize(
    ("family", "layout", "targets", "bits", "settings"),
    [
        ("gpt_oss", "zero3", USUAL, None, {}),
        ("mixtral", "zero3", ("all-linear", "w1", "w2", "w3"), 4, {"gradient_checkpointing": True}),
        ("llama4_text", "ddp", USUAL, 8, {}),
        ("gpt_oss", "ddp", (), 4, {}),
    ],
)
def test_experts_train_as_in_plain_peft(family, layout, targets, bits, settings, tmp_path):
    base = families.save(tmp_path / "base", family)
    trained("ddp", base, tmp_path / "start", targets, bits, {"learning_rate": 0, "max_steps": 1})
    model = PeftModel.from_pretrained(plain_peft.rounded_base(base, bits), tmp_path / "start", is_trainable=True)
    assert any("experts.base_layer.lora_A" in name for name, _ in model.named_parameters()) == bool(targets)
    expected = plain_training(model, ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR))
    arguments = layout, base, tmp_path / "run", targets, bits, settings
    for history in [trained(*arguments)] if layout == "ddp" else on_ranks(2, trained, *arguments):
        assert_same_curve(history, expected)
    assert_same_weights(plain_peft.saved_weights(tmp_path / "run"), plain_peft.adapter_weights(model))


def test_adapted_4_bit_experts_in_bf16_follow_fp32(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_moe", torch.bfloat16)
    fp32, bf16 = (trained("ddp", base, tmp_path / str(on), USUAL, 4, {"bf16": on}) for on in (False, True))
    assert_same_curve(bf16, fp32, tolerance=0.02)


def test_the_usual_names_give_the_adapter_that_they_give_in_peft(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_moe")
    theirs = get_peft_model(plain_peft.base_model(base), LoraConfig(r=2, lora_alpha=4, target_modules=list(USUAL)))
    ours = source_of(base, USUAL).handle(seed=0).model

    def described(model):
        layers = {name: module.scaling for name, module in model.named_modules() if hasattr(module, "lora_A")}
        return layers, {name: p.shape for name, p in model.named_parameters() if p.requires_grad}

    assert described(ours) == described(theirs)


def test_the_flag_that_the_run_names_adapts_the_experts_which_then_resume_and_merge(tmp_path, caplog):
    base = families.save(tmp_path / "base", "mixtral")
    run = fine_tune(base, tmp_path / "default", "--use_peft", *NO_TRIAL)
    assert not any("experts" in key for key in plain_peft.saved_weights(run))
    said = re.search(r"get no adapter. To adapt them too, pass (.+)\.", caplog.text)
    caplog.clear()
    flags = ["--use_peft", "--load_in_4bit", *NO_TRIAL, *said[1].split()]
    run = fine_tune(base, tmp_path / "run", *flags)
    assert "get no adapter" not in caplog.text
    assert read_json(run / "base_model.json")["quantised_experts"]
    assert sum("experts" in key for key in plain_peft.saved_weights(run)) == 8

    resumed = fine_tune(base, tmp_path / "resumed", *flags, "--resume_from_checkpoint", run / "checkpoint-1")
    assert_same_weights(plain_peft.saved_weights(resumed), plain_peft.saved_weights(run), tolerance=0)
    again = fine_tune(run, tmp_path / "again", *flags)
    first_step = json.loads((again / "metrics.jsonl").read_text().splitlines()[0])
    assert first_step["loss"] == pytest.approx(read_json(run / "all_results.json")["eval_loss"], rel=1e-5)

    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    assert_same_weights(merged.state_dict(), plain_peft.adapted(base, run).merge_and_unload().state_dict(), 1e-7)
    ours, theirs = (
        load_model(engines.Pretrained(run), CPU),
        PeftModel.from_pretrained(plain_peft.rounded_base(base, 4), run),
    )
    greedy = {"input_ids": plain_peft.IDS, "max_new_tokens": 4, "do_sample": False}
    assert ours.generate(**greedy).tolist() == theirs.generate(**greedy).tolist()


@pytest.mark.parametrize(
    ("targets", "lora", "message"),
    [
        (("gate_proj",), {}, "gate_proj and up_proj are fused"),
        (USUAL, {"use_dora": True}, "cannot adapt fused experts with --use_dora"),
        (USUAL, {"lora_dropout": 0.1}, "cannot adapt fused experts with --lora_dropout"),
    ],
)
def test_what_peft_cannot_do_to_experts_is_refused(targets, lora, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        source_of(families.save(tmp_path, "qwen3_moe"), targets, **lora).handle(seed=0)


@pytest.mark.parametrize(("targets", "bits"), [((), 4), ((), 8), (USUAL, 4), (USUAL, None)])
def test_no_unpacked_or_adapted_experts_are_kept_for_the_backward_pass(targets, bits, tmp_path):
    model = materialise(source_of(families.save(tmp_path, "qwen3_moe"), targets, bits).handle(seed=0), CPU).train()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(input_ids=plain_peft.IDS).logits.sum().backward()
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    made = [tensor.untyped_storage() for tensor in kept if tensor.untyped_storage().data_ptr() not in own]
    assert max(storage.nbytes() for storage in made) < 4 * (4 * 64 * 32)


def test_a_stack_too_large_for_one_call_is_quantised_in_parts(tmp_path, monkeypatch):
    base = families.save(tmp_path, "qwen3_moe")
    monkeypatch.setattr(quantised, "_MAX_VALUES_PER_MATRIX", 3000)
    ours = load_model(engines.Pretrained(base), CPU, bits=8)
    torch.testing.assert_close(plain_peft.logits(ours), plain_peft.logits(plain_peft.rounded_base(base, 8)))


def test_experts_in_4_bits_hold_little_more_than_half_a_byte_a_value(tmp_path):
    base = families.save(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=16, moe_intermediate_size=256)
    experts = load_model(engines.Pretrained(base), CPU, bits=4).model.layers[0].mlp.experts
    parts = [module for module in experts.modules() if isinstance(module, quantised.QuantisedLinear)]
    held = [tensor for part in parts for tensor in part.store.get()]
    assert not list(experts.parameters())
    assert 0.5 < sum(tensor.nbytes for tensor in held) / (16 * 3 * 256 * 32) < 0.53
