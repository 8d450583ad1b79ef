"""The flags that say how a model is built: whose code, and which attention."""

import json

import pytest
import torch
from transformers import dynamic_module_utils

from engines import UsageError
from engines.models.loading import load_model
from finetune.modeling.options import ModelOptions
from finetune.modeling.sources import pretrained
from tests.support import tiny
from tests.support.adapter_jobs import fine_tune, read_json
from tests.support.reference import assert_same_curve
from tests.support.runs import history

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own_llama"


class OwnLlama(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_trust_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base, marker = tiny.save_causal_lm(tmp_path / "base"), tmp_path / "imported"
    stock = fine_tune(base, tmp_path / "stock", "--sample_answers", 0)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnLlama"}
    config = read_json(base / "config.json") | {"model_type": "own_llama", "architectures": ["OwnLlama"]}
    (base / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
    (base / "own.py").write_text(OWN_CODE.format(marker=str(marker)))

    with pytest.raises(UsageError, match="--trust_remote_code"):
        fine_tune(base, tmp_path / "run")
    assert not marker.exists()

    run = fine_tune(base, tmp_path / "run", "--trust_remote_code", "--sample_answers", 0)
    assert marker.exists()
    assert read_json(run / "config.json")["architectures"] == ["OwnLlama"]
    assert_same_curve(history(run), history(stock))


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_attn_implementation_chooses_the_kernel(name, tmp_path):
    options = ModelOptions(model_name_or_path=str(tiny.save_causal_lm(tmp_path)), attn_implementation=name)
    model = load_model(pretrained(options), torch.device("cpu"))
    with torch.profiler.profile() as profile:
        model(torch.tensor([[1, 2, 3]]))
    assert any("scaled_dot_product_attention" in event.name for event in profile.events()) == (name == "sdpa")
