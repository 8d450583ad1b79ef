"""`finetune export`, against peft's own merge and the libraries' own loaders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import engines
from engines.system.memory import peak_memory_bytes
from finetune import vision
from tests.support import images, plain_peft, tiny
from tests.support.adapter_jobs import MARKERS, export, fine_tune, read_json
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_weights

NEW_TOKENS = ("--chat_template", "chatml", "--added_special_tokens", *MARKERS)


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    """A run with no adapter, on a base in bf16."""
    folder = tmp_path_factory.mktemp("whole")
    return fine_tune(tiny.save_causal_lm(folder / "base", "llama_tied", torch.bfloat16), folder / "run")


def stored(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama_tied", NEW_TOKENS),
        ("llama", (*NEW_TOKENS, "--use_dora", "--load_in_4bit")),
        ("gpt2", ("--use_dora", "--use_rslora")),
        ("gpt_neox", ()),
        ("mixtral", ()),
        ("llama_tied", ("--lora_modules_to_save", "lm_head", "norm")),
    ],
)
def test_a_merge_equals_pefts(name, flags, tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", name)
    run = fine_tune(base, tmp_path / "run", "--use_peft", *flags)
    out = export(run, tmp_path / "out", "--merge", "--max_shard_megabytes", 0.04)
    expected = plain_peft.adapted(base, run).merge_and_unload()
    assert_same_weights(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected.state_dict(), tolerance=1e-7)
    assert stored(out).keys() == stored(base).keys()
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert not list(out.glob("adapter*"))
    assert read_json(out / "generation_config.json") == read_json(run / "generation_config.json")
    assert AutoTokenizer.from_pretrained(out).chat_template == AutoTokenizer.from_pretrained(run).chat_template


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_side_of_tied_embeddings_is_merged_untied(target, tmp_path):
    """It was saved by PEFT itself, with no config and no tokenizer."""
    base = tiny.save_causal_lm(tmp_path / "base", "llama_tied")
    config = LoraConfig(target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(plain_peft.base_model(base), config)
    model.save_pretrained(tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "adapter", tmp_path / "out", "--merge"))
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(plain_peft.logits(merged), plain_peft.logits(model))
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 257


def test_a_merge_is_summed_in_fp32_and_stored_in_the_bases_dtype(full_run, tmp_path):
    base = full_run.with_name("base")
    checkpoint = fine_tune(base, tmp_path / "run", "--use_peft") / "checkpoint-1"
    expected = plain_peft.adapted(base, checkpoint).merge_and_unload().state_dict()
    for dtype, flags in ((torch.bfloat16, ()), (torch.float16, ("--dtype", "fp16"))):
        merged = AutoModelForCausalLM.from_pretrained(export(checkpoint, tmp_path / str(dtype), "--merge", *flags))
        assert_same_weights(merged.state_dict(), {key: value.to(dtype) for key, value in expected.items()}, tolerance=0)


def test_an_adapter_is_exported_as_one_and_its_card_loads_it(full_run, tmp_path, monkeypatch):
    run = fine_tune(full_run.with_name("base"), tmp_path / "run", "--use_peft", "--lora_r", 2)
    out = export(run / "checkpoint-2", tmp_path / "my-adapter")
    assert_same_weights(stored(out), stored(run), tolerance=0)
    card, names = ModelCard.load(out / "README.md"), {}
    assert (card.data.library_name, card.data.pipeline_tag) == ("peft", "text-generation")
    assert f"| eval_loss | {read_json(run / 'all_results.json')['eval_loss']:.5g} |" in card.text
    assert "| lora_r | 2 |" in card.text
    assert str(full_run.parent) not in str(card)
    monkeypatch.chdir(tmp_path)
    exec(card.text.split("```python")[1].split("```")[0], names)
    assert isinstance(names["model"], PeftModel)


def test_a_checkpoint_becomes_what_the_final_model_would_be(full_run, tmp_path):
    out = export(full_run / "checkpoint-2", tmp_path / "out")
    assert_same_weights(stored(out), stored(full_run), tolerance=0)
    assert read_json(out / "config.json") == read_json(full_run / "config.json")
    expected = {"README.md", "config.json", "generation_config.json", "model.safetensors", "chat_template.jinja"}
    assert {path.name for path in out.iterdir()} == expected | {"tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in export(full_run, tmp_path / "final", "--merge").iterdir()} == {
        p.name for p in out.iterdir()
    }
    in_fp32 = export(full_run / "checkpoint-2", tmp_path / "fp32", "--dtype", "float32", "--max_shard_megabytes", 0.04)
    assert_same_weights(stored(in_fp32), stored(full_run / "checkpoint-2"), tolerance=0)
    assert AutoModelForCausalLM.from_pretrained(in_fp32).dtype == torch.float32


def test_an_unfinished_run_gives_its_newest_valid_checkpoint(full_run, tmp_path):
    run = shutil.copytree(full_run, tmp_path / "run")
    (run / "model.safetensors").unlink()
    (run / "checkpoint-2/model.safetensors").write_bytes(b"cut short")
    assert_same_weights(stored(export(run, tmp_path / "out", "--dtype", "fp32")), stored(run / "checkpoint-1"), 0)
    with pytest.raises(engines.UsageError, match="checkpoint-2 is damaged"):
        export(run / "checkpoint-2", tmp_path / "other")


def test_what_cannot_be_exported_is_refused_and_leaves_nothing(full_run, tmp_path):
    large = tiny.causal_lm()
    large.lm_head.weight.data[0, 0] = -1e5
    large.save_pretrained(tmp_path / "large")
    for arguments, message in (
        ((full_run, full_run), "is in use"),
        ((tmp_path / "nowhere", tmp_path / "out"), "no such folder"),
        ((tmp_path, tmp_path / "out"), "holds no model"),
        ((full_run, tmp_path / "out", "--dtype", "nf4"), "--dtype must be one of"),
        ((tmp_path / "large", tmp_path / "out", "--dtype", "float16"), "lm_head.weight has values too large"),
    ):
        with pytest.raises(engines.UsageError, match=message):
            export(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["large"]


@pytest.mark.parametrize(("name", "flags"), [("resnet", ["--use_dora"]), ("vit", ["--load_in_4bit"])])
def test_a_merged_image_model_loads_with_plain_timm(name, flags, tmp_path):
    base, run = images.save_model(tmp_path / "base", name), tmp_path / "run"
    examples = images.save_class_folders(tmp_path / "pictures")
    words = ["--model_name_or_path", base, "--train_file", tmp_path / "pictures", "--output_dir", run, "--use_peft"]
    vision.main([*map(str, words), "--max_steps", "2", "--learning_rate", "0.01", "--bf16", "false", *flags])
    merged, plain = images.load_model(export(run, tmp_path / "out", "--merge")), images.load_model(base)
    plain.reset_classifier(3)
    inputs, _ = images.as_batch(examples, merged)
    torch.testing.assert_close(merged(inputs), PeftModel.from_pretrained(plain, run).eval()(inputs))
    assert merged.pretrained_cfg["label_names"] == ["a", "b", "c"]
    halved = export(tmp_path / "out", tmp_path / "halved", "--dtype", "bf16", "--max_shard_megabytes", 0.001)
    torch.testing.assert_close(images.load_model(halved)(inputs), merged(inputs), atol=0.05, rtol=0)


def memory_added_by_merge(folder):
    """A first, small merge has the libraries import all that they will."""
    export(folder / "small/adapter", folder / "small/out", "--merge")
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory_bytes(torch.device("cpu"))
    export(folder / "large/adapter", folder / "large/out", "--merge", "--max_shard_megabytes", 8)
    return peak_memory_bytes(torch.device("cpu")) - before


def test_a_merge_needs_far_less_memory_than_the_model(tmp_path):
    for name, sizes in {"small": {}, "large": {"hidden_size": 1024, "num_hidden_layers": 14}}.items():
        base = tiny.save_causal_lm(tmp_path / name / "base", **sizes)
        model = get_peft_model(plain_peft.base_model(base), LoraConfig(target_modules="all-linear", r=1))
        model.save_pretrained(tmp_path / name / "adapter")
    (added,) = on_ranks(1, memory_added_by_merge, tmp_path)
    size = json.loads((tmp_path / "large/out/model.safetensors.index.json").read_bytes())["metadata"]["total_size"]
    assert added < size / 3
