"""Log-probabilities that are computed in chunks match those of the full logits, whatever weighs the tokens."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from engines.kernels import cross_entropy, log_probs
from engines.kernels.cross_entropy import LogitTransform
from tests.support.output_layers import HIDDEN, PLAIN, TOKENS, VOCABULARY, errors, fused, plain, problem, with_gradients

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trained", [("weight", "bias"), ("bias",), ()])
@pytest.mark.parametrize("transform", [PLAIN, LogitTransform(0.5), LogitTransform(2.0, 3.0)])
def test_values_and_gradients_match_the_full_logits(device, trained, transform):
    inputs = *problem(device, trained=trained), transform
    ours = with_gradients(fused, *inputs)
    assert max(errors(ours, with_gradients(plain, *inputs))) < 1e-5
    with torch.no_grad():
        assert torch.equal(fused(*inputs), ours[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trained", [("weight", "bias"), ()])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1e-9), (torch.float16, 1e-9), (torch.float16, 1e6)])
def test_in_16_bits_tiny_and_huge_weights_are_as_exact_as_ordinary_ones_under_autocast(device, trained, dtype, scale):
    inputs = problem(device, trained=trained)
    ours = with_gradients(fused, *inputs, scale=scale, dtype=dtype)
    assert ours[0].dtype == torch.float32
    usual = errors(with_gradients(plain, *inputs, dtype=dtype), with_gradients(plain, *inputs))
    for own, limit in zip(errors(ours, with_gradients(plain, *inputs, scale=scale)), usual, strict=True):
        assert own < 1.5 * limit


def test_weights_of_zero_give_a_gradient_of_zero_in_fp16():
    assert not any(grad.any() for grad in with_gradients(fused, *problem(), scale=0.0, dtype=torch.float16)[1:])


@pytest.mark.parametrize("trained", [("weight", "bias"), ()])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_no_positions_give_every_parameter_a_gradient_of_zero(trained, dtype):
    result, *gradients = with_gradients(fused, *problem(trained=trained, count=0), dtype=dtype)
    assert result.shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


def test_a_padded_vocabulary_changes_nothing(monkeypatch):
    """Only a GPU pads it."""
    monkeypatch.setattr(log_probs, "aligned", lambda weight: nn.functional.pad(weight, (0, 0, 0, 27)))
    inputs = problem()
    assert max(errors(with_gradients(fused, *inputs), with_gradients(plain, *inputs))) < 1e-5


def test_a_hook_on_the_weight_gets_the_gradient_and_the_head_is_called_once():
    """ZeRO relies on both."""
    model, *others = problem(has_bias=False)
    expected, seen = with_gradients(plain, model, *others)[2], []
    model.head.weight.register_hook(seen.append)
    model.head.register_forward_pre_hook(lambda *_: seen.append("call"))
    with_gradients(fused, model, *others)
    assert seen[::2] == ["call", "call"]
    assert max(errors([seen[1] + seen[3]], [expected])) < 1e-5


@pytest.mark.parametrize(
    ("trained", "is_training", "matmuls"), [(("weight",), False, 1), ((), True, 2), (("weight",), True, 4)]
)
def test_only_a_trained_head_computes_its_logits_twice_and_none_holds_them_all(
    trained, is_training, matmuls, monkeypatch
):
    held = []

    def token_losses(logits, *others, **options):
        held.append(logits.untyped_storage().nbytes() // (4 * VOCABULARY))
        return cross_entropy.token_losses(logits, *others, **options)

    monkeypatch.setattr(log_probs, "token_losses", token_losses)
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(is_training):
        result = fused(*problem(trained=trained, has_bias=False))
        if is_training:
            result.sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * TOKENS * HIDDEN * VOCABULARY
    assert set(held) == {TOKENS // 2}
