"""Quantised layers compute what their dequantised weights would."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import engines
from engines.models.loading import load_model
from engines.models.quantised_linear import QuantisedLinear
from tests.support import families, plain_peft


@pytest.mark.parametrize(("family", "bits"), [("mamba", 4), ("mamba", 8), ("falcon_mamba", 4), ("jamba", 4)])
def test_a_parent_may_multiply_by_a_quantised_weight_in_bf16(family, bits, tmp_path):
    base = families.save(tmp_path, family, torch.bfloat16)
    ours = load_model(engines.Pretrained(base), torch.device("cpu"), bits=bits)
    plain = AutoModelForCausalLM.from_pretrained(base)
    for name, layer in ours.named_modules():
        if isinstance(layer, QuantisedLinear):
            plain.get_submodule(name).weight.data.copy_(layer.weight)
    expected = plain_peft.logits(plain).float()
    assert (plain_peft.logits(ours) - expected).norm() < 0.02 * expected.norm()
