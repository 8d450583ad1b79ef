"""An adapter's checkpoint holds what trains and no more, and resumes on any layout."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import engines
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.storage import manifest
from engines.storage.manifest import Manifest
from tests.support import plain_peft, tiny
from tests.support.adapter_jobs import read_json
from tests.support.layouts import train_on
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

SETTINGS = {"global_batch_size": 4, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4}


def trained(layout, base, folder, bits=None, lora=None, extras=None, **settings):
    source = Adapted(engines.Pretrained(base), Lora(**{"r": 4, "lora_alpha": 8, "token_ids": [7]} | (lora or {})), bits)
    return train_on(layout, source, tiny.rows(10), extras, output_dir=folder, **SETTINGS | settings).history


def trained_with(layout, base, folder, keywords):
    return trained(layout, base, folder, **keywords)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    trained("ddp", tiny.save_causal_lm(folder / "base", "llama_tied"), folder / "run")
    return folder


@pytest.mark.parametrize(("saving", "resuming", "bits"), [("zero3", "ddp", None), ("ddp", "zero2", 4)])
def test_a_checkpoint_resumes_on_another_layout(saving, resuming, bits, first, tmp_path):
    keywords = {"bits": bits, "lora": {"use_dora": True}}
    expected, _ = on_ranks(2, trained_with, saving, first / "base", tmp_path / "whole", keywords)
    keywords["resume_from_checkpoint"] = tmp_path / "whole/checkpoint-2"
    (history,) = on_ranks(1, trained_with, resuming, first / "base", tmp_path / "resumed", keywords)
    assert_same_curve(history, expected)
    assert_same_weights(*(plain_peft.saved_weights(tmp_path / name) for name in ("resumed", "whole")))


def test_qlora_with_8_bit_adamw_and_dropout_resumes_bit_for_bit(first, tmp_path):
    """At this rank, an adapter is large enough for bitsandbytes to quantise its optimizer state."""
    keywords = {"bits": 4, "optim": "adamw_8bit", "lora": {"r": 128, "lora_dropout": 0.2}}
    expected = trained("ddp", first / "base", tmp_path / "whole", **keywords)
    checkpoint = tmp_path / "whole/checkpoint-2"
    assert not Manifest.read(checkpoint).optimizer["portable"]
    assert (
        trained("ddp", first / "base", tmp_path / "resumed", resume_from_checkpoint=checkpoint, **keywords) == expected
    )
    assert_same_weights(*(plain_peft.saved_weights(tmp_path / name) for name in ("resumed", "whole")), tolerance=0)


def test_a_checkpoint_holds_what_trains_and_names_its_base(first):
    checkpoint = first / "run/checkpoint-2"
    size = sum(tensor.numel() for tensor in plain_peft.saved_weights(checkpoint).values())
    assert size == read_json(first / "run/all_results.json")["trainable_parameters"]
    assert [path.name for path in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert read_json(checkpoint / "adapter_config.json")["base_model_name_or_path"] == str(first / "base")
    assert Manifest.read(checkpoint).base_model["name_or_path"] == str(first / "base")


def test_a_missing_tensor_is_an_error(first, tmp_path):
    """The checksums are made to match, so that only the look for each tensor can notice."""
    checkpoint = shutil.copytree(first / "run/checkpoint-2", tmp_path / "other/checkpoint-2")
    weights, file = plain_peft.saved_weights(first / "run/checkpoint-2"), checkpoint / "adapter_model.safetensors"
    del weights[next(key for key in weights if "trainable_tokens" in key)]
    save_file(weights, file)
    record = Manifest.read(checkpoint)
    record.files[file.name] = manifest.describe(file)
    record.write(checkpoint)
    with pytest.raises(engines.UsageError, match=r"lacks 1 of the model's tensors, such as .*trainable_tokens"):
        trained("ddp", first / "base", tmp_path / "run", resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lora": {"lora_alpha": 16}}, "lora_alpha was 8 and is now 16"), ({"bits": 4}, "bits was None and is now 4")],
)
def test_a_resume_with_another_adapter_is_refused(change, message, first, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        trained("ddp", first / "base", tmp_path, resume_from_checkpoint=first / "run/checkpoint-2", **change)


def test_a_resume_on_other_base_weights_is_refused(first, tmp_path):
    other = tiny.save_causal_lm(tmp_path / "base", "llama_tied", seed=1)
    with pytest.raises(engines.UsageError, match="the base model's weights changed"):
        trained("ddp", other, tmp_path / "run", resume_from_checkpoint=first / "run/checkpoint-2")


def test_the_seed_alone_decides_a_new_adapter(first, tmp_path):
    def start(name, seed, **lora):
        torch.manual_seed(len(name))
        trained("ddp", first / "base", tmp_path / name, lora=lora, seed=seed, learning_rate=0, max_steps=1)
        return plain_peft.saved_weights(tmp_path / name)[
            "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"
        ]

    drawn = start("all", 1)
    assert torch.equal(drawn, start("only one", 1, target_modules=("v_proj",)))
    assert not torch.equal(drawn, start("reseeded", 2))
    # What peft's own Kaiming-uniform gives a layer of 32 inputs.
    assert 0.9 < drawn.abs().max() * 32**0.5 <= 1


class FrozenValues(engines.Callback):
    def on_step(self, record, model):
        self.held = sum(p.ds_tensor.numel() + p.numel() for p in model.parameters() if not p.requires_grad)


def frozen_values_held(base, folder):
    frozen = FrozenValues()
    trained("zero3", base, folder, extras={"callbacks": [frozen]}, max_steps=1, save_steps=0)
    return frozen.held


def test_zero3_shards_the_frozen_base(first, tmp_path):
    total = tiny.causal_lm("llama_tied").num_parameters()
    assert on_ranks(2, frozen_values_held, first / "base", tmp_path) == [total // 2] * 2
