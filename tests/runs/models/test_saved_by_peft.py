"""What plain peft saved trains on, generates and merges here, to the logits that peft gives."""

import json

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    MllamaConfig,
    MllamaForConditionalGeneration,
)

import engines
from engines.models.loading import load_model
from tests.support import classifiers, families, plain_peft, tiny
from tests.support.adapted_classifiers import SETTINGS, loaded_by_peft, loss_of, save_base
from tests.support.adapter_jobs import export, fine_tune, read_json
from tests.support.adapter_runs import LR, PLAIN
from tests.support.layouts import train_on
from tests.support.reference import assert_same_curve, plain_training, sgd

CPU = torch.device("cpu")
IDS, ROWS = plain_peft.IDS % 256, tiny.rows(7)[2:6]
EMBEDDINGS = ["embed_tokens", "lm_head"]


def lora(**keywords):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj"]} | keywords)


def base_model(base, rows=None):
    model = plain_peft.base_model(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def saved_by_peft(model, config, folder, **keywords):
    model = get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, **keywords)
    return model


def check(model, base, adapter, rows=None):
    expected, merged = plain_peft.logits(model, IDS), export(adapter, adapter.with_name("merged"), "--merge")
    for ours in (load_model(engines.Pretrained(adapter), CPU), AutoModelForCausalLM.from_pretrained(merged)):
        torch.testing.assert_close(plain_peft.logits(ours, IDS), expected, atol=1e-5, rtol=1e-4)
    run, settings = adapter.with_name("run"), PLAIN | {"packing": False, "fused_loss": False}
    history = train_on("ddp", engines.Pretrained(adapter), ROWS, output_dir=run, **settings).history
    assert_same_curve(history, plain_training(model, ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR)))
    for trained in (PeftModel.from_pretrained(base_model(base, rows), run), load_model(engines.Pretrained(run), CPU)):
        torch.testing.assert_close(plain_peft.logits(trained, IDS), plain_peft.logits(model, IDS), atol=1e-4, rtol=1e-4)


KINDS = {
    "grown and saved whole": ("llama_tied", 270, lora(modules_to_save=EMBEDDINGS)),
    "grown and kept tied": ("llama_tied", 270, lora(modules_to_save=EMBEDDINGS, ensure_weight_tying=True)),
    "grown and frozen": ("gpt2", 270, lora(target_modules=["c_attn"], fan_in_fan_out=True)),
    "shrunk": ("llama", 257, lora()),
    "grown and adapted": ("llama", 270, lora(target_modules=EMBEDDINGS)),
    "token rows": ("llama_tied", 270, lora(trainable_token_indices=[5, 269])),
    "patterns": (
        "llama",
        None,
        lora(target_modules=".*_proj", rank_pattern={"v_proj": 3}, alpha_pattern={"up_proj": 1}),
    ),
    "dora and biases": ("qwen2", None, lora(use_dora=True, use_rslora=True, bias="all", layers_to_transform=[1])),
    "experts and router": ("mixtral", None, lora(target_modules="all-linear")),
    "pissa": ("llama", None, lora(init_lora_weights="pissa")),
    "ia3": ("llama", None, peft.IA3Config(task_type="CAUSAL_LM")),
    "vera": ("llama", None, peft.VeraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_trains_on_generates_and_merges(kind, tmp_path):
    name, rows, config = KINDS[kind]
    base = tiny.save_causal_lm(tmp_path / "base", name)
    check(saved_by_peft(base_model(base, rows), config, tmp_path / "adapter"), base, tmp_path / "adapter", rows)


def test_a_grown_model_that_saved_only_its_output_layer(tmp_path):
    base, adapter = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "adapter"
    config = lora(modules_to_save=["lm_head"])
    check(saved_by_peft(base_model(base, 270), config, adapter, save_embedding_layers=False), base, adapter, 270)


def test_saved_embeddings_with_spare_rows(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    text = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 14, "vision_output_dim": 16, "intermediate_layers_indices": [0]}
    MllamaForConditionalGeneration(MllamaConfig(text_config=text, vision_config=vision)).save_pretrained(base)
    model = MllamaForConditionalGeneration.from_pretrained(base)
    model = saved_by_peft(model, lora(), adapter, save_embedding_layers=True)
    merged = MllamaForConditionalGeneration.from_pretrained(export(adapter, tmp_path / "merged", "--merge"))
    ids = IDS % 64
    torch.testing.assert_close(plain_peft.logits(merged, ids), plain_peft.logits(model, ids), atol=1e-5, rtol=1e-4)
    rows, settings = [{"input_ids": ids[0].tolist()}], PLAIN | {"packing": False, "fused_loss": False}
    history = train_on("ddp", engines.Pretrained(adapter), rows, output_dir=tmp_path / "run", **settings).history
    expected = torch.nn.functional.cross_entropy(plain_peft.logits(model, ids)[0, :-1], ids[0, 1:])
    assert history[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_merge_that_fails_does_not_advise_a_merge(tmp_path):
    base, adapter = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "adapter"
    saved_by_peft(base_model(base), lora(), adapter)
    tiny.save_causal_lm(base, hidden_size=16)
    with pytest.raises(engines.UsageError, match=r"is needed\. Set base_model_name_or_path"):
        export(adapter, tmp_path / "merged", "--merge")


def test_a_pickled_adapter_beside_the_config_of_a_quantised_base(tmp_path):
    base, adapter = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "adapter"
    model = saved_by_peft(base_model(base), lora(), adapter, safe_serialization=False)
    config = read_json(base / "config.json") | {"quantization_config": {"quant_method": "bitsandbytes"}}
    (adapter / "config.json").write_text(json.dumps(config))
    check(model, base, adapter)


def test_an_adapter_for_each_expert_as_transformers_4_had_them(tmp_path):
    base, adapter = families.save(tmp_path / "base", "qwen3_moe"), tmp_path / "adapter"
    lora(target_modules=["gate_proj", "up_proj", "down_proj"], base_model_name_or_path=str(base)).save_pretrained(
        adapter
    )
    weights = {}
    for key, weight in load_file(base / "model.safetensors").items():
        if ".experts." in key:
            layer = f"base_model.model.{key.removesuffix('.weight')}"
            weights[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            weights[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    save_file(weights, adapter / "adapter_model.safetensors")
    check(PeftModel.from_pretrained(base_model(base), adapter, is_trainable=True), base, adapter)


def test_a_tokenizer_longer_than_the_embeddings_gets_rows_that_are_then_kept(tmp_path, caplog):
    base, adapter = tiny.save_causal_lm(tmp_path / "base", vocab_size=257), tmp_path / "adapter"
    saved_by_peft(base_model(base), lora(), adapter)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<pad>"])
    tokenizer.save_pretrained(adapter)
    run = fine_tune(adapter, tmp_path / "run")
    assert "has no embeddings for its added tokens" in caplog.text
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(run)
    torch.testing.assert_close(plain_peft.logits(merged, IDS), plain_peft.logits(theirs, IDS))


def test_a_tensor_that_peft_would_pass_over_is_refused(tmp_path):
    base, adapter = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "adapter"
    saved_by_peft(base_model(base), lora(), adapter)
    unexpected = {"base_model.model.other.lora_A.weight": torch.ones(2, 2)}
    save_file(plain_peft.saved_weights(adapter) | unexpected, adapter / "adapter_model.safetensors")
    with pytest.raises(engines.UsageError, match=r"holds .*other.lora_A.*, which a LlamaForCausalLM has no place for"):
        load_model(engines.Pretrained(adapter), CPU)


def test_virtual_tokens_generate_and_are_refused_for_the_rest(tmp_path):
    base, adapter = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "adapter"
    model = saved_by_peft(
        base_model(base), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), adapter
    )
    ours = load_model(engines.Pretrained(adapter), CPU)
    torch.testing.assert_close(plain_peft.logits(ours), plain_peft.logits(model))
    with pytest.raises(engines.UsageError, match="adds virtual tokens"):
        fine_tune(adapter, tmp_path / "run")
    with pytest.raises(engines.UsageError, match="holds virtual tokens"):
        export(adapter, tmp_path / "merged", "--merge")


def test_a_pooler_that_peft_did_not_save_is_drawn_once_and_then_kept(tmp_path, caplog):
    base, adapter, run = save_base(tmp_path / "base", "bert"), tmp_path / "adapter", tmp_path / "run"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    saved_by_peft(model, LoraConfig(task_type="SEQ_CLS"), adapter)
    rows, source = classifiers.rows(6), engines.Pretrained(adapter, auto_class=AutoModelForSequenceClassification)
    result = engines.train(source, rows, engines.Settings(output_dir=run, **SETTINGS), eval_data=rows)
    assert "has bert.pooler.dense.weight. As in peft, it is random" in caplog.text
    assert loss_of(loaded_by_peft(base, run)) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


def test_a_classifiers_labels_are_counted_from_its_head(tmp_path):
    classifiers.classifier("roberta").base_model.save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    model = saved_by_peft(model, LoraConfig(task_type="SEQ_CLS"), tmp_path / "adapter").eval()
    merged = AutoModelForSequenceClassification.from_pretrained(
        export(tmp_path / "adapter", tmp_path / "out", "--merge")
    )
    rows = classifiers.rows(3)
    torch.testing.assert_close(classifiers.logits_alone(merged, rows), classifiers.logits_alone(model, rows))
