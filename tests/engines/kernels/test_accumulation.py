"""Gradients that are added in place, and weights that are cast once a step, give what autograd and autocast give."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engines.kernels import accumulation
from engines.kernels.fusing import FusedLayers
from tests.support import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Token 3 is the padding, which gets no gradient, and the others are looked up several times.
MICRO_BATCHES = torch.randint(8, (3, 2, 12), generator=torch.Generator().manual_seed(0))


def accumulated(model, *, autocast=False):
    model.zero_grad()
    for ids in MICRO_BATCHES.to(model.device):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen2", "llama_tied", "gpt_neox", "mixtral"])
def test_a_steps_gradient_matches_autograds_and_is_nearly_as_exact_in_bf16(name, device):
    model = tiny.causal_lm(name, pad_token_id=3).to(device)
    exact, rounded = accumulated(model), accumulated(model, autocast=True)
    with FusedLayers(model).applied():
        torch.testing.assert_close(accumulated(model), exact, atol=1e-5, rtol=1e-5)
        assert (accumulated(model, autocast=True) - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matmul_starts_a_sum_or_adds_to_one_across_blocks(dtype, device):
    left, right = (torch.randint(-3, 4, shape, device=device).to(dtype) for shape in ((1100, 4), (4, 1024)))
    total = accumulation.add_matmul(None, left, right)
    assert accumulation.add_matmul(total, left, right, scale=0.5) is total
    assert torch.equal(total, 1.5 * left.float() @ right.float())


class TablesMade(TorchDispatchMode):
    """The dtypes of the new tensors that have a weight's shape."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.dtypes = shape, []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        is_new = not function.is_view and not function._schema.is_mutable
        if is_new and isinstance(result, torch.Tensor) and result.shape == self.shape and "mm" not in str(function):
            self.dtypes.append(result.dtype)
        return result


def test_a_weight_is_cast_once_a_step_and_has_one_gradient():
    model = tiny.causal_lm()
    layers = FusedLayers(model)
    # On a CPU the second step casts into the first one's memory.
    for new_copies in (2, 0):
        with layers.applied(), TablesMade(model.model.layers[0].mlp.down_proj.weight.shape) as made:
            accumulated(model, autocast=True)
        assert made.dtypes == [torch.bfloat16] * new_copies + [torch.float32] * 2


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)])
def test_the_residual_stream_is_bf16_unless_a_models_own_code_meets_an_fp32_weight(name, dtype):
    model = tiny.causal_lm(name)
    with FusedLayers(model).applied(), torch.autocast("cpu"):
        assert {states.dtype for states in model(MICRO_BATCHES[0], output_hidden_states=True).hidden_states} == {dtype}


def test_a_hook_on_a_weight_still_gets_its_gradient():
    model = tiny.causal_lm()
    weights = model.model.embed_tokens.weight, model.model.layers[0].mlp.up_proj.weight
    for weight in weights:
        weight.register_hook(torch.zeros_like)
    with FusedLayers(model).applied():
        accumulated(model)
    assert not any(weight.grad.any() for weight in weights)


def test_a_gradient_that_is_only_asked_for_is_added_to_nothing_and_has_a_gradient():
    def penalty_gradient(model):
        states = model.gpt_neox.embed_in(MICRO_BATCHES[0])
        (slope,) = torch.autograd.grad(model(inputs_embeds=states).logits.square().sum(), states, create_graph=True)
        assert {parameter.grad for parameter in model.parameters()} == {None}
        slope.square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    plain, fused = tiny.causal_lm("gpt_neox"), tiny.causal_lm("gpt_neox")
    for model in (plain, fused):
        model.set_attn_implementation("eager")
    with FusedLayers(fused).applied():
        for own, expected in zip(penalty_gradient(fused), penalty_gradient(plain), strict=True):
            assert (own - expected).norm() <= 1e-4 * expected.norm()
