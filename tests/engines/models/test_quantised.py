"""Quantised layers compute what their dequantised weights would."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import engines
from engines.models.adapters import injection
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


@pytest.mark.parametrize("bits", [4, 8])
def test_dora_with_dropout_keeps_no_weight_for_the_backward_pass_and_gives_pefts_gradients(bits):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["0"], use_dora=True, lora_dropout=0.5, init_lora_weights=False)
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 48)), config)
    plain, weight = copy.deepcopy(model), model.get_base_model()[0].base_layer.weight
    (layer,) = injection.quantise(model, bits, (), skips_experts=False).values()
    layer.take(weight, torch.device("cpu"))
    plain.get_base_model()[0].base_layer.weight.data = layer.weight

    def outcome(model):
        torch.manual_seed(1)
        inputs, saved = torch.randn(3, 64, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda x: x):
            model(inputs).square().sum().backward()
        return weight.numel() in saved, [inputs.grad, *(p.grad for p in model.parameters() if p.requires_grad)]

    (keeps, gradients), (peft_keeps, expected) = outcome(model), outcome(plain)
    assert (keeps, peft_keeps) == (False, True)
    torch.testing.assert_close(gradients, expected)
