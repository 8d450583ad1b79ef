"""Which classifiers are packed."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import engines
from engines.data.dataset import as_data
from engines.objectives.classification.objective import Classification
from engines.objectives.classification.packing import Packing, find_packing
from engines.objectives.fast_paths import FastPathChecker


@pytest.mark.parametrize(
    ("model_type", "sizes", "expected"),
    [
        ("bert", {}, Packing("encoder.layer.11.attention", "first", 0, False)),
        ("roberta", {}, Packing("encoder.layer.11.attention", "first", 1, True)),
        ("distilbert", {}, Packing("", "first", 0, False)),
        ("modernbert", {"classifier_pooling": "mean"}, Packing("", "mean", 50283, False)),
        ("qwen3", {"pad_token_id": 151643, "num_hidden_layers": 4}, Packing("", "last", 151643, False)),
    ],
)
def test_full_sized_configs_pass_the_trial(model_type, sizes, expected):
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(model_type, **sizes))
    with torch.no_grad():
        assert find_packing(model, FastPathChecker(model), ["input_ids"]) == expected


ROWS = [{"input_ids": list(range(5, 5 + length)), "labels": length % 2} for length in (3, 8, 5)]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}


def test_a_decoders_classifier_is_packed_by_default():
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model("llama", **SIZES, num_attention_heads=2)
    )
    objective = Classification(as_data(ROWS, "rows"))
    assert objective.prepare(model, engines.Settings(), torch.device("cpu"), has_collator=False).packed


def test_a_model_that_takes_no_attention_mask_runs_each_example_alone():
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("fnet", **SIZES)).eval()
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in ROWS]
    result = engines.evaluate(model, ROWS, engines.Settings(bf16=False))
    assert result["eval_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
