"""All that is made new, or that training changes, is in the adapter: heads, poolers and BatchNorm's statistics."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification

import engines
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.models.loading import load_model
from tests.support import classifiers
from tests.support.adapted_classifiers import ROWS, SETTINGS, loaded_by_peft, loss_of, save_base
from tests.support.adapter_jobs import export
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_weights


def source_of(folder):
    config = AutoConfig.from_pretrained(folder, num_labels=3)
    return engines.Pretrained(folder, auto_class=AutoModelForSequenceClassification, config=config)


def trained(base, folder, layout, bits):
    settings = engines.Settings(output_dir=folder, deepspeed=deepspeed_config(layout), **SETTINGS)
    source = Adapted(source_of(base), Lora(r=2, lora_alpha=4, token_ids=ROWS[0]["input_ids"][:1]), bits)
    return engines.train_dist(source, ROWS, settings, eval_data=ROWS).metrics["eval_loss"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [("bert", "zero3"), *((name, "ddp") for name in ("roberta", "deberta", "distilbert", "modernbert", "gpt2"))],
)
def test_plain_peft_and_the_merged_export_score_a_classifier_as_its_run_did(name, layout, tmp_path):
    base, run = save_base(tmp_path / "base", name), tmp_path / "run"
    loss = trained(base, run, layout, None) if layout == "ddp" else on_ranks(2, trained, base, run, layout, None)[0]
    model = loaded_by_peft(base, run)
    assert loss_of(model) == pytest.approx(loss, rel=1e-5)
    assert loss_of(AutoModelForSequenceClassification.from_pretrained(run)) == pytest.approx(loss, rel=1e-5)
    assert (run / "model.safetensors").readlink() == base / "model.safetensors"
    merged = AutoModelForSequenceClassification.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    assert_same_weights(merged.state_dict(), model.merge_and_unload().state_dict(), tolerance=1e-7)


@pytest.mark.parametrize("change", ["another head", "more tokens", "shards"])
def test_transformers_loads_a_classifiers_adapter_with_its_class_names(change, tmp_path):
    base, run, model = tmp_path / "base", tmp_path / "run", classifiers.classifier("bert")
    model.save_pretrained(base, max_shard_size="20KB" if change == "shards" else "1GB")
    names = dict(enumerate("abcde"[: model.config.num_labels + 2 * (change == "another head")]))
    size = model.config.vocab_size + 2 * (change == "more tokens")
    config = AutoConfig.from_pretrained(base, id2label=names, vocab_size=size)
    source = engines.Pretrained(base, auto_class=AutoModelForSequenceClassification, config=config)
    settings = engines.Settings(output_dir=run, **SETTINGS)
    result = engines.train(Adapted(source, Lora(r=2, lora_alpha=4)), ROWS, settings, eval_data=ROWS)
    loaded = AutoModelForSequenceClassification.from_pretrained(run)
    assert loaded.config.id2label == names
    assert loss_of(loaded) == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "is_loaded"),
    [
        ({"use_dora": True}, False),
        ({"init_lora_weights": "pissa"}, False),
        ({"use_rslora": True, "lora_bias": True}, True),
        ({"bias": "all"}, True),
        ({"target_modules": ["query", "word_embeddings"]}, True),
    ],
)
def test_transformers_loads_a_classifiers_adapter_rightly_or_not_at_all(options, is_loaded, tmp_path, caplog):
    base, adapter, run = tmp_path / "base", tmp_path / "adapter", tmp_path / "run"
    classifiers.classifier("bert").save_pretrained(base)
    model = AutoModelForSequenceClassification.from_pretrained(base)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, **options)).save_pretrained(adapter)
    source = engines.Pretrained(adapter, auto_class=AutoModelForSequenceClassification)
    loss = engines.train(source, ROWS, engines.Settings(output_dir=run, **SETTINGS), eval_data=ROWS).metrics[
        "eval_loss"
    ]
    assert loss_of(loaded_by_peft(base, run)) == pytest.approx(loss, rel=1e-5)
    assert ("PeftModel.from_pretrained" in caplog.text) != is_loaded
    if is_loaded:
        assert loss_of(AutoModelForSequenceClassification.from_pretrained(run)) == pytest.approx(loss, rel=1e-5)
    else:
        with pytest.raises(OSError, match=r"model\.safetensors"):
            AutoModelForSequenceClassification.from_pretrained(run)


def test_a_base_that_is_gone_at_the_end_costs_only_the_links(tmp_path, caplog):
    base, run = save_base(tmp_path / "base", "bert"), tmp_path / "run"

    class Remover(engines.Callback):
        def on_step(self, *_):
            (base / "model.safetensors").unlink(missing_ok=True)

    source = Adapted(source_of(base), Lora(r=2, lora_alpha=4))
    engines.train(source, ROWS, engines.Settings(output_dir=run, **SETTINGS), callbacks=[Remover()])
    assert [path.name for path in run.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert "so load it with peft" in caplog.text


def test_a_qlora_classifier_is_loaded_as_it_was_trained(tmp_path):
    base, run = save_base(tmp_path / "base", "bert"), tmp_path / "run"
    loss = trained(base, run, "ddp", 4)
    assert loss_of(load_model(source_of(run), torch.device("cpu"))) == pytest.approx(loss, rel=1e-5)
    assert engines.evaluate(source_of(run), ROWS, engines.Settings(bf16=False))["eval_loss"] == pytest.approx(loss)
    with pytest.raises(engines.UsageError, match=r"has no trained bert.pooler"):
        load_model(source_of(base), torch.device("cpu"))


def test_a_callers_new_pooler_is_saved_although_peft_would_miss_it(tmp_path):
    base, run = save_base(tmp_path / "base", "bert"), tmp_path / "run"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))
    engines.train(model, ROWS, engines.Settings(output_dir=run, **SETTINGS))
    assert loss_of(loaded_by_peft(base, run)) == pytest.approx(loss_of(model), rel=1e-6)


def test_a_callers_batch_norm_statistics_are_saved(tmp_path):
    torch.manual_seed(0)
    base, inputs = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), torch.randn(8, 4) + 3
    model = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=["0"], modules_to_save=["2"]))
    engines.train(model, [(x, n % 2) for n, x in enumerate(inputs)], engines.Settings(output_dir=tmp_path, **SETTINGS))
    loaded = PeftModel.from_pretrained(base, tmp_path).eval()
    assert base[1].num_batches_tracked == 2
    torch.testing.assert_close(loaded(inputs), model.eval()(inputs))
