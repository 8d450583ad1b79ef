"""On text, a multimodal model's language model trains as in plain PyTorch, and all else leaves as it came in."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import engines
from engines.models import multimodal
from finetune.commands.plan.meta_model import meta_model_of
from finetune.flags import parsing
from finetune.jobs import jobs_supporting
from finetune.jobs.clm.flags import ClmJob
from tests.support import tiny
from tests.support.adapter_jobs import export, fine_tune, read_json
from tests.support.layouts import train_on
from tests.support.multimodal import (
    MODEL_TYPES,
    PROCESSOR,
    as_its_card_says,
    load,
    multimodal_lm,
    rewrite_weights,
    save_multimodal_lm,
)
from tests.support.parity import LR, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, token_losses
from tests.support.runs import AUTO, Signal, history, train, train_here, weights

ROW = tiny.rows(1)[0]
PLAIN_PATHS = {"packing": False, "fused_loss": False}


def assert_came_out_as_it_went_in(base, folder):
    assert read_json(folder / "config.json")["architectures"] == read_json(base / "config.json")["architectures"]
    assert {name: read_json(folder / name) for name in PROCESSOR} == PROCESSOR
    before, after = weights(base), weights(folder)
    assert after.keys() == before.keys()
    outside = [key for key in before if "language_model" not in key and "lm_head" not in key]
    torch.testing.assert_close(
        {key: after[key] for key in outside}, {key: before[key] for key in outside}, atol=0, rtol=0
    )


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_towers_are_what_text_gives_no_gradient(model_type):
    model = multimodal_lm(model_type)
    token_losses(model, {"input_ids": [5, 9, 7], "labels": [5, 9, 7]}).sum().backward()
    # Gemma 3n runs its embeddings of image and audio tokens on a dummy token, and discards the result.
    unused = {name for name, p in model.named_parameters() if p.grad is None}
    unused |= {name for name, _ in model.named_parameters() if ".embed_vision." in name or ".embed_audio." in name}
    assert multimodal.tower_parameters(model).keys() == unused


@pytest.mark.parametrize("model_type", ["qwen3_5", "mistral3", "llama4"])
def test_the_language_model_trains_as_in_plain_pytorch_and_the_rest_does_not_decay(model_type, tmp_path):
    base, run = save_multimodal_lm(tmp_path / "base", model_type), tmp_path / "run"
    settings = PLAIN | PLAIN_PATHS | {"weight_decay": 0.1, "output_dir": run, "num_train_epochs": 1}
    extras = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=LR, weight_decay=0.1)}
    result = train_on("ddp", engines.Pretrained(base), tiny.rows(6), extras, **settings)
    model = load(base)
    plain = plain_training(
        model, tiny.rows(6), batch_size=4, epochs=1, make_optimizer=lambda m: extras["optimizer"](m.parameters())
    )
    assert_same_curve(result.history, plain, 1e-4)
    assert_same_weights(result.model.state_dict(), model.state_dict(), 1e-4)
    assert_came_out_as_it_went_in(base, run)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As Qwen3.5 is published: in bf16, with some tensors in fp32, and with layers that transformers does not load."""
    # transformers reads the tokenizer as Qwen's, which adds a token of its own.
    base = save_multimodal_lm(tmp_path_factory.mktemp("qwen") / "base", "qwen3_5", torch.bfloat16, vocab_size=258)

    def as_published(tensors):
        in_fp32 = [key for key in tensors if key.endswith(("A_log", "linear_attn.norm.weight", "merger.norm.weight"))]
        extra = {"mtp.fc.weight": torch.randn(16, 32).bfloat16()}
        return tensors | extra | {key: torch.rand(tensors[key].shape) for key in in_fp32}

    rewrite_weights(base, as_published)
    return base


def dtypes(folder):
    return {key: tensor.dtype for key, tensor in weights(folder).items()}


def test_checkpoints_the_final_model_and_exports_have_all_that_came_in(qwen, tmp_path):
    run = fine_tune(qwen, tmp_path / "run", "--weight_decay", 0.1, "--max_shard_megabytes", 0.02)
    exports = [export(run, tmp_path / "final"), export(run / "checkpoint-1", tmp_path / "early")]
    for folder in (run, run / "checkpoint-1", *exports):
        assert_came_out_as_it_went_in(qwen, folder)
    assert [dtypes(folder) for folder in (run, *exports)] == [dtypes(qwen)] * 3
    optimizer_state = [key for path in run.glob("checkpoint-1/optimizer/*") for key in load_file(path)]
    assert any("language_model" in key for key in optimizer_state)
    assert not any("visual" in key for key in optimizer_state)
    assert (run / "sample_answers.json").exists()
    assert type(as_its_card_says(exports[0])).__name__ == "Qwen3_5ForConditionalGeneration"


def test_an_adapter_loads_onto_the_published_class_and_merges_into_it(qwen, tmp_path):
    run = fine_tune(qwen, tmp_path / "run", "--use_peft", "--sample_answers", 0)
    assert all("language_model" in key for key in load_file(run / "adapter_model.safetensors"))
    merged = export(run, tmp_path / "merged", "--merge")
    assert_came_out_as_it_went_in(qwen, merged)
    assert dtypes(merged) == dtypes(qwen)
    adapted = as_its_card_says(export(run, qwen.with_name("adapter"))).float()
    ours = engines.evaluate(engines.Pretrained(run), [ROW], engines.Settings(bf16=False, **PLAIN_PATHS))["eval_loss"]
    assert ours == pytest.approx(token_losses(adapted, ROW).mean().item(), rel=1e-5)
    assert ours != pytest.approx(token_losses(load(qwen, dtype=torch.float32), ROW).mean().item(), rel=1e-3)


def test_an_adapter_that_peft_put_on_the_text_only_class_gets_that_class(qwen, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["up_proj"], init_lora_weights=False)
    adapted = get_peft_model(load(qwen, AutoModelForCausalLM, dtype=torch.float32), config)
    adapted.save_pretrained(tmp_path)
    metrics = engines.evaluate(engines.Pretrained(tmp_path), [ROW], engines.Settings(bf16=False, **PLAIN_PATHS))
    assert metrics["eval_loss"] == pytest.approx(token_losses(adapted, ROW).mean().item(), rel=1e-5)


def test_a_model_whose_towers_were_removed_trains_as_the_text_only_class(qwen, tmp_path):
    base = shutil.copytree(qwen, tmp_path / "base")
    rewrite_weights(base, lambda tensors: {key: tensor for key, tensor in tensors.items() if "visual" not in key})
    assert type(engines.Pretrained(base).handle(seed=0).model).__name__ == "Qwen3_5ForCausalLM"


def test_a_plan_counts_only_the_language_model_as_trainable(qwen):
    meta_model = meta_model_of(
        jobs_supporting("plan")["clm"], parsing.build(ClmJob, {"model_name_or_path": str(qwen)}, {})
    )
    text = sum(p.numel() for name, p in load(qwen).named_parameters() if "visual" not in name)
    assert sum(meta_model.counts(engines.Settings()).trainable_sizes) == text


def train_from(base, layout, folder, settings, stop_at=None):
    extras = {"callbacks": [Signal(stop_at)]} if stop_at else None
    try:
        train(layout, folder, PLAIN_PATHS | {"max_steps": 4} | settings, extras, engines.Pretrained(base))
    except engines.TrainingStopped:
        assert stop_at


def test_a_run_whose_base_is_gone_still_ends_with_all_that_came_in(qwen, tmp_path):
    base = shutil.copytree(qwen, tmp_path / "base")
    train_from(base, "ddp", tmp_path / "run", {"save_total_limit": 1, "save_steps": 1}, stop_at=2)
    shutil.rmtree(base)
    train_from(base, "ddp", tmp_path / "run", {"save_total_limit": 1, "save_steps": 1} | AUTO)
    assert_came_out_as_it_went_in(qwen, tmp_path / "run")
    assert dtypes(tmp_path / "run") == dtypes(qwen)


def test_zero3_with_gradient_checkpointing_is_resumed_on_one_device(tmp_path):
    base = save_multimodal_lm(tmp_path / "base", "gemma3")
    # The published files have the names of an earlier transformers.
    rewrite_weights(
        base, lambda old: {key.replace("vision_tower.", "vision_tower.vision_model."): old[key] for key in old}
    )
    train_from(base, "ddp", tmp_path / "whole", {})
    on_ranks(2, train_from, base, "zero3", tmp_path / "run", {"gradient_checkpointing": True}, 2)
    train_from(base, "ddp", tmp_path / "run", AUTO)
    assert_same_curve(history(tmp_path / "run"), history(tmp_path / "whole"), 1e-4)
    assert_came_out_as_it_went_in(base, tmp_path / "run")
    load(tmp_path / "run")


def test_bf16_under_zero_does_not_round_the_towers(tmp_path):
    base = save_multimodal_lm(tmp_path / "base", "mistral3", torch.float16)
    on_ranks(1, train_from, base, "zero2", tmp_path / "run", {"bf16": True, "max_steps": 1, "warmup_steps": 0})
    assert_came_out_as_it_went_in(base, tmp_path / "run")


def test_a_classifier_trains_its_language_model_and_head(tmp_path):
    base, run = save_multimodal_lm(tmp_path / "base", "gemma3"), tmp_path / "run"
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(tiny.rows(4))]
    source = engines.Pretrained(base, auto_class=AutoModelForSequenceClassification)
    engines.train(source, rows, engines.Settings(**PLAIN | {"weight_decay": 0.1, "packing": False, "output_dir": run}))
    before, after = load(base).model.state_dict(), load(run, AutoModelForSequenceClassification).model.state_dict()
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {
        "language_model"
    }
    assert {name: read_json(run / name) for name in PROCESSOR} == PROCESSOR


def test_towers_train_when_some_of_a_callers_batches_have_images():
    model = multimodal_lm("gemma3")
    model.config.image_token_id = 200
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    before = model.model.vision_tower.embeddings.patch_embedding.weight.clone()

    def collate(examples):
        ids = torch.tensor([example["input_ids"] for example in examples])
        images = int((ids[:, 0] == 200).sum())
        return {"input_ids": ids, "labels": ids} | ({"pixel_values": torch.ones(images, 3, 4, 4)} if images else {})

    rows = [{"input_ids": [token] * 4 + [5, 9, 7]} for token in (3, 4, 200, 6)]
    loader = DataLoader(rows, batch_size=4, collate_fn=collate)
    engines.train_clm(model, loader, engines.Settings(bf16=False, max_steps=1, warmup_steps=0, fused_loss=False))
    assert not torch.equal(model.model.vision_tower.embeddings.patch_embedding.weight, before)


def test_a_tensor_that_llama_4_lacks_is_an_error_and_not_a_random_start(tmp_path):
    base = save_multimodal_lm(tmp_path / "base", "llama4")
    rewrite_weights(
        base, lambda tensors: {key: tensor for key, tensor in tensors.items() if "1.self_attn.q_proj" not in key}
    )
    with pytest.raises(engines.UsageError, match="lacks 1 of the model's tensors"):
        train_here(tmp_path / "run", model=engines.Pretrained(base), **PLAIN_PATHS)


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    base = save_multimodal_lm(tmp_path / "base", "mistral3")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    run = fine_tune(base, tmp_path / "run", "--sample_answers", 0, "--packing", "false")
    assert AutoTokenizer.from_pretrained(run).chat_template == template
    assert read_json(run / "chat_template.json") == {"chat_template": template}
