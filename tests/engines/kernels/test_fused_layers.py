"""Fused layers give what the model's own give, keep less, and stay away from what they do not match."""

import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import engines
from engines.kernels import accumulation, linear, ops
from engines.kernels.attention import sdpa
from engines.kernels.fusing import FusedLayers
from tests.support import tiny
from tests.support.parity import PLAIN, prepared

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IDS = torch.arange(24).view(2, 12)


def spelled_norm(hidden, weight):
    return hidden / (hidden.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight


def with_tables(rotate):
    def rotated(query, key):
        angles = torch.arange(20, device=query.device).view(1, 5, 4).repeat(1, 1, 2).double()
        return torch.cat(rotate(query, key, angles.cos().to(query.dtype), angles.sin().to(query.dtype)), dim=1)[:, 1:4]

    return rotated


KERNELS = {
    "rope": (with_tables(ops.rope), with_tables(apply_rotary_pos_emb), [(2, 3, 5, 8), (2, 1, 5, 8)]),
    "norm": (lambda hidden, weight: ops.rms_norm(hidden, weight, 0.1), spelled_norm, [(2, 5, 3, 16), (16,)]),
    "swiglu": (ops.swiglu, lambda gate, values: gate * gate.sigmoid() * values, [(2, 5, 16)] * 2),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_and_its_gradients_match_the_formula_in_float64(name, dtype, tolerance, device):
    kernel, formula, shapes = KERNELS[name]
    torch.manual_seed(0)
    # Values that are not centred show a mean that is wrongly taken off.
    inputs = [(torch.randn(shape, device=device) + 1).to(dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    gradient = (torch.randn(shapes[0], device=device) + 1).to(dtype)
    output, expected = kernel(*inputs), formula(*exact)
    assert output.dtype == dtype
    ours = (output.detach().clone(), *torch.autograd.grad(output, inputs, gradient.clone()))
    theirs = (expected, *torch.autograd.grad(expected, exact, gradient.double()))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, check_dtype=False)


def with_lora(name="qwen2", **lora):
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **lora)
    model = get_peft_model(tiny.causal_lm(name), config)
    # At their default size, random adapters swamp the model, and rounding then decides its attention.
    for parameter in model.parameters():
        parameter.data.mul_(0.2 if parameter.requires_grad else 1)
    return model


def fused_kinds(model):
    """Of transformers' and peft's own classes."""
    return {type(module).__name__ for module in FusedLayers(model).fusions if "torch." not in type(module).__module__}


def test_only_layers_that_are_spelled_like_a_kernel_are_fused():
    assert fused_kinds(tiny.causal_lm("qwen")) == {"Qwen3RMSNorm", "Qwen3MLP", "Qwen3Attention"}
    # Gemma's gate is a GELU.
    assert fused_kinds(tiny.causal_lm("gemma")) == {"Gemma2RMSNorm", "Gemma2Attention"}
    assert fused_kinds(tiny.causal_lm("gpt2")) == set()
    # Cohere rotates neighbouring features, and not a head's two halves.
    cohere = AutoConfig.for_model("cohere", vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    cohere.num_attention_heads = cohere.num_key_value_heads = cohere.head_dim = 8
    assert fused_kinds(AutoModelForCausalLM.from_config(cohere)) == {"CohereMLP"}
    assert "Linear" in fused_kinds(with_lora())
    for variant in ({"use_dora": True}, {"lora_dropout": 0.1}, {"lora_bias": True}):
        assert "Linear" not in fused_kinds(with_lora(**variant))


@pytest.mark.parametrize("name", ["llama", "gemma", "gpt_neox"])
def test_rope_is_fused_with_no_change_to_the_models_file(name, monkeypatch):
    """GPT-NeoX rotates a quarter of each head, which the kernel leaves to it."""
    model, calls = tiny.causal_lm(name, initializer_range=0.3), []
    expected, layers, rope = gradient_of(model), FusedLayers(model), ops.rope
    names = dict(vars(inspect.getmodule(model)))
    monkeypatch.setattr(ops, "rope", lambda *tensors: calls.append(1) or rope(*tensors))
    with layers.applied():
        torch.testing.assert_close(gradient_of(model), expected, atol=2e-5, rtol=1e-4)
        assert vars(inspect.getmodule(model)) == names
    assert len(calls) == (0 if name == "gpt_neox" else 2)


def gradient_of(model, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        loss = model(input_ids=IDS, labels=IDS).loss
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def test_fused_lora_matches_peft_and_is_as_exact_under_autocast():
    model = with_lora()
    exact, rounded = gradient_of(model), gradient_of(model, autocast=True)
    with FusedLayers(model).applied():
        torch.testing.assert_close(gradient_of(model), exact, atol=1e-6, rtol=1e-5)
        assert (gradient_of(model, autocast=True) - exact).norm() < 1.5 * (rounded - exact).norm()
    assert not any("forward" in vars(module) for module in model.modules())


def test_an_adapter_that_is_switched_off_later_stays_off():
    model = with_lora()
    with FusedLayers(model).applied(), model.disable_adapter():
        torch.testing.assert_close(model(input_ids=IDS).logits, tiny.causal_lm("qwen2")(input_ids=IDS).logits)


def test_an_adapted_expert_may_get_no_tokens():
    model = with_lora()
    with FusedLayers(model).applied():
        assert model.base_model.model.model.layers[0].mlp(torch.empty(0, 32)).shape == (0, 32)


def test_a_callers_hooks_on_inner_modules_still_run(tmp_path):
    model, seen = with_lora(), set()
    block = model.base_model.model.model.layers[0].mlp

    class Hooking(engines.Callback):
        def on_step(self, record, model):
            block.act_fn.register_forward_hook(lambda *_: seen.add("activation"))
            block.up_proj.lora_B["default"].register_forward_pre_hook(lambda *_: seen.add("adapter"))

    engines.train_clm(
        model, tiny.rows(2), engines.Settings(**PLAIN, bf16=False, output_dir=tmp_path), callbacks=[Hooking()]
    )
    assert seen == {"activation", "adapter"}


def test_a_block_whose_projection_has_a_hook_is_left_alone():
    """On a GPU, SwiGLU's backward pass would write over what the hook has kept."""
    model = tiny.causal_lm()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with FusedLayers(model).applied():
        assert ["forward" in vars(layer.mlp) for layer in model.model.layers] == [False, True]


def test_a_callers_loss_can_take_a_gradients_gradient(tmp_path):
    def penalised(outputs, labels, model):
        loss = outputs.logits.square().mean()
        (gradient,) = torch.autograd.grad(loss, model.model.layers[-1].mlp.up_proj.weight, create_graph=True)
        return loss + gradient.square().sum()

    settings = engines.Settings(**PLAIN, bf16=False, output_dir=tmp_path)
    history = engines.train_clm(tiny.causal_lm(), tiny.rows(2), settings, loss_fn=penalised).history
    assert history[1]["loss"] < history[0]["loss"]


def kept_bytes(tokens, vocabulary=1000, **settings):
    """What a forward pass over one document keeps for the backward pass, weights aside."""
    model = tiny.causal_lm(vocab_size=vocabulary, max_position_embeddings=tokens)
    objective, collator = prepared(model, **settings)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with objective.active(model), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective.compute_loss(model, collator.collate([{"input_ids": torch.arange(tokens) % 256}], [0]))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights)


def test_memory_grows_linearly_with_a_document_and_not_with_the_vocabulary():
    short, long = kept_bytes(512), kept_bytes(5120)
    assert long == pytest.approx(10 * short, rel=0.01)
    assert kept_bytes(5120, vocabulary=4000) == long
    assert short < 0.85 * kept_bytes(512, fused_layers=False)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_dropout_drops_its_fraction_independently_and_follows_the_seed(share):
    values = torch.ones(999, 1001, requires_grad=True)
    torch.manual_seed(0)
    first, second = ops.dropout(values, share), ops.dropout(values, share)
    torch.testing.assert_close(first.unique(), torch.nn.functional.dropout(values, share).unique())
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)
    dropped, again = first.flatten() == 0, second.flatten() == 0
    fractions = [mask.float().mean().item() for mask in (dropped, dropped & again, dropped[1:] & dropped[:-1])]
    # Four standard deviations, at the most.
    assert fractions == pytest.approx([share, share**2, share**2], abs=0.002)
    torch.manual_seed(0)
    assert torch.equal(ops.dropout(values, share), first)


@pytest.mark.parametrize("is_causal", [True, False])
def test_attention_with_dropout_is_on_average_attention_without(is_causal):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, 6, 4).expand(-1, -1, 20000, -1, -1)
    rule = sdpa.AttentionSpec(0.5, is_causal, dropout=0.2)
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    heads = sdpa.by_document(*by_token, [6], rule).transpose(0, 1)
    plain = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=0.5)
    assert not torch.equal(heads[0], heads[1])
    torch.testing.assert_close(heads.mean(dim=0), plain[0, 0], atol=0.03, rtol=0)


def test_a_recycled_gradient_is_overwritten_in_the_same_memory():
    weight, (gradient, rows) = torch.nn.Parameter(torch.ones(4, 4)), torch.randn(2, 3, 4).bfloat16()
    memory = weight.grad = accumulation.empty_gradient(weight).fill_(torch.nan)
    accumulation.recycle_gradients([weight])
    weight.grad = None
    with torch.autocast("cpu", torch.bfloat16):
        outputs = linear.linear(rows, weight, None, linear.WorkingWeights())
    outputs.backward(gradient)
    assert weight.grad.data_ptr() == memory.data_ptr()
    assert torch.equal(weight.grad, (gradient.T @ rows).float())


def test_a_cpu_casts_the_next_steps_weights_into_the_same_memory():
    working, weights = linear.WorkingWeights(), [torch.nn.Parameter(torch.randn(4, 3)) for _ in range(2)]
    first = [working.of(weight, torch.bfloat16) for weight in weights]
    working.clear()
    for weight in weights:
        weight.data.add_(1)
    second = [working.of(weight, torch.bfloat16) for weight in weights]
    assert {copy.data_ptr() for copy in second} == {copy.data_ptr() for copy in first}
    assert all(torch.equal(copy, weight.bfloat16()) for copy, weight in zip(second, weights, strict=True))
