"""Adapters go where they have an effect, whatever the family, and plain peft finds the same places."""

import json

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import engines
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.models.adapters.targets import embedding_names
from engines.models.weight_readers import bypassed_children
from tests.support import families, plain_peft, tiny
from tests.support.adapter_jobs import NO_TRIAL, export, fine_tune, read_json
from tests.support.layouts import train_on
from tests.support.reference import token_losses

ROWS = tiny.rows(7)[2:5]
ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


def trained(base, folder, **lora):
    source = Adapted(engines.Pretrained(base), Lora(r=2, lora_alpha=4, **lora))
    settings = {"max_steps": 1, "learning_rate": 0.01, "save_steps": 0, "packing": False, "fused_loss": False}
    return train_on("ddp", source, ROWS, {"eval_data": ROWS}, output_dir=folder, **settings).metrics["eval_loss"]


def adapted_layers(folder):
    """Each with whether it has learned something."""
    weights = plain_peft.saved_weights(folder)
    return {key.removesuffix(".lora_B.weight"): bool(b.any()) for key, b in weights.items() if ".lora_B." in key}


def loss_in_peft(folder):
    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    assert plain_peft.adapter_weights(model).keys() == plain_peft.saved_weights(folder).keys()
    with torch.no_grad():
        return torch.cat([token_losses(model, row) for row in ROWS]).mean().item()


@pytest.mark.parametrize(
    ("family", "wanted", "unwanted"),
    [
        ("mamba2", {"in_proj"}, {"out_proj"}),
        ("mamba", {"in_proj"}, {"out_proj", "dt_proj", "x_proj"}),
        ("bamba", ATTENTION | MLP | {"in_proj"}, {"out_proj"}),
        ("llama4_text", ATTENTION | MLP, {"router", "experts"}),
        ("gemma3n_text", ATTENTION | MLP | {"prediction_coefs", "modality_router"}, {"correction_coefs"}),
        ("gemma3", ATTENTION | MLP, {"fc1", "out_proj"}),
        ("falcon", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}, set()),
        ("qwen2_moe", ATTENTION | MLP | {"experts"}, set()),
        # Its pooler is called, and the output is not used.
        ("big_bird", {"query", "dense"}, {"pooler"}),
        # Each layer has a list with a module for every depth, and calls only its own.
        ("zamba2", ATTENTION, set()),
        # peft would garble the names of the shared experts' adapters as it loads them.
        ("laguna", ATTENTION | MLP, set()),
    ],
)
def test_every_default_adapter_learns_and_peft_reloads_it(family, wanted, unwanted, tmp_path):
    loss = trained(families.save(tmp_path / "base", family), tmp_path / "run")
    layers = adapted_layers(tmp_path / "run")
    assert all(layers.values())
    kinds = {name.rpartition(".")[2] for name in layers}
    assert kinds >= wanted
    assert not kinds & unwanted
    assert loss_in_peft(tmp_path / "run") == pytest.approx(loss, rel=1e-5)


def test_a_layer_that_a_fused_kernel_would_bypass_is_adapted_only_by_name(tmp_path, caplog):
    trained(families.save(tmp_path / "base", "mamba"), tmp_path / "run", target_modules=("x_proj",))
    assert {name.rpartition(".")[2] for name in adapted_layers(tmp_path / "run")} == {"x_proj"}
    assert "x_proj layers to a fused kernel" in caplog.text


def test_a_layer_whose_dtype_is_read_is_not_bypassed():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    assert not any(map(bypassed_children, transformers.T5EncoderModel(config).modules()))


def test_named_layers_are_those_of_the_language_model(tmp_path, caplog):
    trained(families.save(tmp_path / "base", "gemma3"), tmp_path / "run", target_modules=("q_proj", "fc1"))
    expected = [f"base_model.model.model.language_model.layers.{layer}.self_attn.q_proj" for layer in (0, 1)]
    assert sorted(adapted_layers(tmp_path / "run")) == expected
    assert "does not use the fc1 layers" in caplog.text


@pytest.mark.parametrize(("family", "name"), [("mamba2", "out_proj"), ("llama4_text", "router")])
def test_a_layer_that_cannot_take_an_adapter_is_refused_by_name(family, name, tmp_path):
    with pytest.raises(engines.UsageError, match=f"'{name}' names no module that can train this way"):
        trained(families.save(tmp_path / "base", family), tmp_path / "run", target_modules=(name,))


def test_with_dropout_the_default_leaves_out_the_experts_that_peft_would_refuse(tmp_path, caplog):
    """peft shortens twenty names or more, to ones that it then takes for the experts'."""
    base = families.save(tmp_path / "base", "qwen2_moe", num_hidden_layers=5)
    loss = trained(base, tmp_path / "run", lora_dropout=0.1)
    assert "experts" not in {name.rpartition(".")[2] for name in adapted_layers(tmp_path / "run")}
    assert "get no adapter" in caplog.text
    assert loss_in_peft(tmp_path / "run") == pytest.approx(loss, rel=1e-5)


def test_an_added_token_trains_its_row_of_every_table(tmp_path):
    base = families.save(tmp_path / "base", "gemma4_text", vocab_size=257, vocab_size_per_layer_input=257)
    run = fine_tune(base, tmp_path / "run", "--use_peft", "--added_tokens", "Count", *NO_TRIAL)
    rows = read_json(run / "adapter_config.json")["trainable_token_indices"]
    assert rows["model.embed_tokens"][-1:] == rows["model.embed_tokens_per_layer"] == [257]
    again = fine_tune(run, tmp_path / "again", "--use_peft", *NO_TRIAL)
    first_step = json.loads((again / "metrics.jsonl").read_text().splitlines()[0])
    assert first_step["loss"] == pytest.approx(read_json(run / "all_results.json")["eval_loss"], rel=1e-5)


def test_separate_adapters_on_one_shared_weight_are_not_merged(tmp_path):
    trained(families.save(tmp_path / "base", "zamba2"), tmp_path / "run")
    with pytest.raises(engines.UsageError, match="share one weight"):
        export(tmp_path / "run", tmp_path / "merged", "--merge")


def test_an_adapter_leaves_out_the_batch_norm_statistics_of_a_frozen_tower(tmp_path):
    tower = {"architecture": "test_resnet", "hidden_size": 8}
    config = transformers.FastVlmConfig(text_config=families.CONFIGS["gemma3"]["text_config"], vision_config=tower)
    transformers.FastVlmForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    trained(tmp_path / "base", tmp_path / "run")
    assert all(".lora_" in key for key in plain_peft.saved_weights(tmp_path / "run"))


@pytest.mark.parametrize("model_type", ["canine", "perceiver"])
def test_a_model_may_name_no_embedding_layer(model_type):
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(
            transformers.AutoConfig.for_model(model_type)
        )
    assert embedding_names(model) == []
