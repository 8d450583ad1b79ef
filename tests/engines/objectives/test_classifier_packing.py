"""Which classifiers are packed."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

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
