"""Attention over packed documents gives what one mask over the whole row gives, forward and backward."""

import logging
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import engines
from engines.kernels.attention import opaque, packed, sdpa, varlen
from engines.kernels.attention.sdpa import AttentionSpec
from engines.objectives.causal_lm.objective import CausalLM
from tests.support import tiny

LENGTHS = [150, 9, 9, 4, 1]
CPU = torch.device("cpu")


def projections(dtype=torch.float32):
    """Laid out as a model's are: by token, with four query heads to two of keys and values."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, sum(LENGTHS), heads, 8, generator=generator).to(dtype) for heads in (4, 2, 2)]


def attend_packed(*states, is_causal=True, window=None):
    options = {"scaling": 0.3, "is_causal": is_causal, "sliding_window": window}
    inputs = packed.Documents.model_inputs(LENGTHS)
    return packed.attend(None, *(tensor.transpose(1, 2) for tensor in states), None, **options, **inputs)[0]


def masked(*states, is_causal=True, window=None):
    document = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    distance = torch.arange(sum(LENGTHS))[:, None] - torch.arange(sum(LENGTHS))
    mask = (document[:, None] == document) & (distance.abs() < (window or 150)) & ((distance >= 0) | (not is_causal))
    heads = (tensor.double().transpose(1, 2) for tensor in states)
    return scaled_dot_product_attention(*heads, mask, scale=0.3, enable_gqa=True).transpose(1, 2)


def with_gradients(function, states, **options):
    states = [tensor.detach().requires_grad_() for tensor in states]
    output = function(*states, **options)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    return [output, *torch.autograd.grad(output, states, gradient)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("window", [None, 3, 150])
def test_outputs_and_gradients_match_one_mask_over_the_row(dtype, tolerance, is_causal, window):
    ours = with_gradients(attend_packed, projections(dtype), is_causal=is_causal, window=window)
    theirs = with_gradients(masked, projections(dtype), is_causal=is_causal, window=window)
    for own, right in zip(ours, theirs, strict=True):
        assert own.dtype == dtype
        assert (own - right).double().norm() < tolerance * right.double().norm()


def test_second_derivatives_are_there_for_a_caller_who_asks_for_the_math_kernel():
    def penalty_gradient(function):
        query, key, value = (tensor.requires_grad_() for tensor in projections())
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(function(query, key, value).square().sum(), query, create_graph=True)
        return torch.autograd.grad(first.square().sum(), key)[0]

    torch.testing.assert_close(penalty_gradient(attend_packed), penalty_gradient(masked), rtol=1e-3, atol=1e-3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def test_nothing_is_copied_around_the_operator_and_the_gradients_suit_the_projections():
    states = [tensor.requires_grad_() for tensor in projections()]
    with Operators() as operators:
        output = attend_packed(*states)
        gradients = torch.autograd.grad(output, states, output)
    assert operators.names[operators.names.index("packed_attention") :] == [
        "packed_attention",
        "packed_attention_backward",
    ]
    assert all(tensor.is_contiguous() for tensor in (output, *gradients))


@pytest.mark.parametrize("options", [{"sliding_window": 3}, {"softcap": 5.0}, {"s_aux": torch.zeros(4)}])
def test_the_output_of_a_single_document_is_contiguous_as_transformers_own_is(options):
    heads = (tensor.transpose(1, 2) for tensor in projections())
    output, _ = packed.attend(None, *heads, None, **options, **packed.Documents.model_inputs([sum(LENGTHS)]))
    assert output.is_contiguous()


def test_cudnn_is_left_out_of_padded_batches_and_then_restored():
    model, objective = tiny.causal_lm("llama"), CausalLM()
    objective.prepare(model, engines.Settings(packing=False), CPU, has_collator=False)
    with objective.active(model):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def documented_kernel(query, key, value, offsets, *_, scale, window_size, enable_gqa=False):
    """What `varlen_attn` is documented to compute. The real one needs a GPU."""
    behind, ahead = (len(query) if reach < 0 else reach for reach in window_size)
    outputs = []
    for start, end in pairwise(offsets.tolist()):
        distance = torch.arange(end - start)[:, None] - torch.arange(end - start)
        heads = (tensor[start:end].transpose(0, 1).float() for tensor in (query, key, value))
        mask = (distance <= behind) & (distance >= -ahead)
        outputs.append(scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype)


def wrong_backward(query, key, *others, **options):
    return documented_kernel(query, key.detach() + (key - key.detach()) / 2, *others, **options)


def refusing_long_documents(query, key, value, offsets, _, longest, *others, **options):
    if longest > 128:
        raise ValueError("too long")
    return documented_kernel(query, key, value, offsets, **options)


@pytest.mark.parametrize(
    ("kernel", "head_size", "said"),
    [
        (documented_kernel, 8, "Using variable-length FlashAttention with grouped heads."),
        (wrong_backward, 16, "it is off by 50"),
        (refusing_long_documents, 24, "ValueError: too long"),
    ],
)
def test_the_trial_of_the_gpu_kernel_passes_only_a_right_one(kernel, head_size, said, monkeypatch, caplog):
    """Each case has a head size of its own, since a trial's outcome is remembered."""
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(logging.getLogger("engines"), "propagate", True)
    with caplog.at_level(logging.INFO, "engines"):
        assert varlen.works(CPU, torch.bfloat16, head_size, True) == (kernel is documented_kernel)
    assert said in caplog.text


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("window", [None, 3])
def test_both_ways_to_attend_match_one_mask_over_the_whole_row(is_causal, window):
    lengths = [600, 9, 9, 4, 1]
    query, key, value = torch.randn(3, 1, 2, sum(lengths), 8, generator=torch.Generator().manual_seed(0))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(sum(lengths))[:, None] - torch.arange(sum(lengths))
    mask = (document[:, None] == document) & (distance.abs() < (window or 600)) & ((distance >= 0) | (not is_causal))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3).transpose(1, 2)
    rule, offsets = (
        packed.AttentionSpec(0.3, is_causal, window),
        packed.Documents.model_inputs(lengths)["cu_seq_lens_q"],
    )
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    torch.testing.assert_close(sdpa.by_document(*by_token, lengths, rule), expected[0])
    torch.testing.assert_close(sdpa.padded(*by_token, offsets, 600, rule), expected[0])


def test_recomputed_attention_draws_the_same_dropout_mask_again():
    query, key, value, gradient = torch.randn(4, 30, 2, 8, generator=torch.Generator().manual_seed(0))
    offsets, rule = torch.tensor([0, 20, 30]), AttentionSpec(0.3, is_causal=False, dropout=0.5)
    output, other = (opaque.attend(query, key, value.requires_grad_(), offsets, offsets, rule) for _ in range(2))
    assert not torch.equal(output, other)
    # Under one mask, the output is linear in the values.
    (to_value,) = torch.autograd.grad(output, value, gradient)
    torch.testing.assert_close((to_value * value).sum(), (gradient * output).sum())
