"""A tiled MLP gives plain PyTorch's gradients, and no tensor of all tokens times its width."""

import copy

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaMLP

from engines.kernels import accumulation, compiling
from engines.kernels.tiling.function import in_tiles
from engines.kernels.tiling.mlps import TILE_TOKENS
from engines.models.source import enable_activation_checkpointing
from tests.support import tiny
from tests.support.largest_tensor import LargestTensor
from tests.support.parity import prepared

TILE = 16


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setitem(TILE_TOKENS, "cpu", TILE)


def checkpointed(model, **settings):
    """Gives the objective, and a function that gives the gradients for one document of a given length."""
    enable_activation_checkpointing(model.train())
    objective, collator = prepared(model, gradient_checkpointing=True, **settings)

    def gradients(length):
        model.zero_grad()
        with objective.active(model):
            objective.compute_loss(model, collator.collate([{"input_ids": list(range(length))}], [0])).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}

    return objective, gradients


def test_tiles_bound_the_widest_tensor_add_no_pass_and_leave_short_micro_batches_alone():
    tokens, width = 100, 1024
    objective, gradients = checkpointed(tiny.causal_lm(intermediate_size=width))

    def measured():
        with LargestTensor() as largest, FlopCounterMode(display=False) as flops:
            return gradients(tokens), largest.size, flops.get_total_flops()

    (tiled, tiled_size, tiled_flops), short = measured(), gradients(TILE)
    objective.tiles.max_tokens = tokens
    whole, whole_size, whole_flops = measured()
    assert (tiled_size, whole_size) == (32 * width, tokens * width)
    assert tiled_flops == whole_flops
    torch.testing.assert_close(tiled, whole, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(short, gradients(TILE), atol=0, rtol=0)


def test_compiled_blocks_leave_a_long_micro_batch_to_the_tiles(monkeypatch):
    compiled = []

    def compile_blocks(function):
        return lambda block, *args, **kwargs: compiled.append(args[0].shape[1]) or function(block, *args, **kwargs)

    monkeypatch.setattr(compiling, "_compile", compile_blocks)
    monkeypatch.setattr(compiling.trials, "passes", lambda *_: True)
    _, gradients = checkpointed(tiny.causal_lm(), torch_compile=True)
    _, expected = checkpointed(tiny.causal_lm())
    torch.testing.assert_close(gradients(50), expected(50), atol=0, rtol=0)
    gradients(TILE)
    assert set(compiled) == {TILE}


def test_the_experts_are_tiled_and_the_router_loss_sees_every_token():
    model = tiny.causal_lm("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    plain, ids = copy.deepcopy(model).train(), torch.arange(50)[None]
    (49 * plain(input_ids=ids, labels=ids).loss).backward()
    objective, gradients = checkpointed(model)
    assert objective.tiles.mlps == [layer.mlp.experts for layer in model.model.layers]
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(gradients(50), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda mlp, hidden: hidden + 1e-9 * hidden.mean(dim=1, keepdim=True),
        lambda mlp, hidden: hidden.cumsum(dim=1) if mlp.training else hidden,
        lambda mlp, hidden: hidden * torch.arange(hidden.shape[1])[:, None],
    ],
    ids=["a slight leak", "only in training", "by position"],
)
def test_an_mlp_that_does_not_treat_each_token_alone_is_not_tiled(mixed, monkeypatch):
    own = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, hidden: own(mlp, mixed(mlp, hidden)))
    objective, _ = checkpointed(tiny.causal_lm(), packing=False, fused_loss=False, fused_layers=False)
    assert not objective.tiles.mlps


def test_a_callers_hooks_fire_once_for_a_micro_batch():
    model, calls = tiny.causal_lm(), []
    first, second = (layer.mlp for layer in model.model.layers)
    objective, gradients = checkpointed(model)
    first.up_proj.register_full_backward_hook(lambda _, __, grads: calls.append(tuple(grads[0].shape)))
    second.up_proj.weight.register_hook(lambda _: calls.append("weight"))
    gradients(50)
    assert (objective.tiles.mlps, calls) == ([second], ["weight", (1, 50, 48)])


def test_lora_dropout_draws_the_same_masks_in_the_backward_pass():
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
    mlp = peft.get_peft_model(tiny.causal_lm(), config).base_model.model.model.layers[0].mlp.train()
    hidden = torch.randn(2, 20, 32, requires_grad=True)
    leaves = [hidden, *(parameter for parameter in mlp.parameters() if parameter.requires_grad)]

    def outcome(forward):
        torch.manual_seed(0)
        return torch.autograd.grad(forward().square().sum(), leaves), torch.rand(1)

    torch.testing.assert_close(
        outcome(lambda: in_tiles(mlp, mlp.forward, 10, [hidden], {})),
        outcome(lambda: torch.cat([mlp(tile) for tile in hidden.flatten(0, 1).split(10)])),
    )


def test_bf16_gradients_are_summed_over_the_tiles_in_fp32():
    """A sum of ones in bf16 stops at 256."""
    layer, hidden = torch.nn.Linear(1, 1, dtype=torch.bfloat16), torch.ones(300, 1, dtype=torch.bfloat16)
    in_tiles(layer, layer.forward, 1, [hidden], {}).sum().backward()
    assert layer.weight.grad.item() == 300


def test_tiles_sum_in_a_recycled_gradient_and_allocate_no_second_one():
    layer = torch.nn.Linear(1, 1)
    memory = layer.weight.grad = accumulation.empty_gradient(layer.weight).fill_(torch.nan)
    accumulation.recycle_gradients([layer.weight])
    layer.zero_grad()
    in_tiles(layer, layer.forward, 1, [torch.ones(3, 1)], {}).sum().backward()
    assert (layer.weight.grad.data_ptr(), layer.weight.grad.item()) == (memory.data_ptr(), 3)
