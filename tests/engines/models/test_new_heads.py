"""A head that the files lack is drawn as `from_pretrained` draws it."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

import engines
from engines.distributed.world import one_device
from engines.system.seeds import derive

_ENCODER = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES = {
    "t5": {"d_model": 64, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2},
    "modernbert": _ENCODER | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "bert": _ENCODER,
}


def new_tensors(folder, model_type, seed):
    config = AutoConfig.for_model(model_type, vocab_size=16, num_labels=32, **SIZES[model_type])
    AutoModel.from_config(config).save_pretrained(folder)
    handle = engines.Pretrained(folder, auto_class=AutoModelForSequenceClassification).handle(seed)
    return {name: tensor for name, tensor in handle.tensors(one_device()) if name in handle.new_parameters()}


@pytest.mark.parametrize("model_type", SIZES)
def test_a_new_head_has_the_distribution_that_transformers_gives_it(model_type, tmp_path):
    ours = new_tensors(tmp_path, model_type, seed=0)
    torch.manual_seed(0)
    model, report = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert ours.keys() == set(report["missing_keys"])
    for name, tensor in ours.items():
        theirs = model.get_parameter(name)
        assert tensor.std().item() == pytest.approx(theirs.std().item(), rel=0.1), name
        assert tensor.mean().item() == pytest.approx(theirs.mean().item(), abs=0.02), name


def test_a_new_heads_values_depend_on_the_seed_and_its_name_alone(tmp_path):
    generator = torch.Generator().manual_seed(derive(3, "weights", "classifier"))
    expected = torch.empty(32, 64).normal_(std=0.02, generator=generator)
    assert torch.equal(new_tensors(tmp_path, "bert", seed=3)["classifier.weight"], expected)
