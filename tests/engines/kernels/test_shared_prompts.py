"""Two answers that share a prompt get what one mask over the whole row gives them, forward and backward."""

import functools
import logging

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engines.kernels.attention import opaque, packed, varlen
from engines.kernels.attention.packed import Documents
from engines.kernels.attention.sdpa import AttentionSpec
from engines.models import transformers_adapter
from tests.support import tiny
from tests.support.shared_prompts import SCALE, attend_packed, inputs_of, masked, places, projections, with_gradients

# Equally long segments follow each other, as a run.
ROW = [(20, 7, 30), (9,), (1, 1, 1), (4, 5, 9), (8, 1, 2)]
# Its second answer has two blocks of queries.
LONG_ROW = [(30, 3, 520)]
SINKS = torch.tensor([-1.0, 0.0, 1.0, 2.0])


def assert_matches_the_mask(function, row=ROW, dtype=torch.float32, **options):
    ours = with_gradients(function, projections(row, dtype), row=row, **options)
    theirs = with_gradients(masked, projections(row, dtype), row=row, **options)
    for own, right in zip(ours, theirs, strict=True):
        assert own.dtype == dtype
        assert (own - right).double().norm() < (1e-6 if dtype == torch.float32 else 4e-3) * right.double().norm()


def test_a_second_answers_positions_go_on_from_the_prompt_and_each_document_keeps_its_length():
    inputs = inputs_of(ROW)
    assert torch.equal(inputs["position_ids"][0], places(ROW)[2])
    assert inputs["documents"].lengths == (57, 9, 3, 18, 11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sliding_window": 3},
        # It covers every segment, but not the first document's prompt with its second answer.
        {"sliding_window": 40},
        {"softcap": 2.0},
        {"s_aux": SINKS},
        {"s_aux": SINKS, "sliding_window": 6},
    ],
)
def test_outputs_and_gradients_match_one_mask_over_the_row(dtype, options):
    assert_matches_the_mask(attend_packed, dtype=dtype, **options)


def test_without_amx_bf16_matches_it_too(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert_matches_the_mask(attend_packed, dtype=torch.bfloat16)


def test_a_long_second_answer_matches_it_in_blocks():
    assert_matches_the_mask(attend_packed, LONG_ROW, sliding_window=100)


def test_it_is_matched_with_flash_attention_switched_off():
    with sdpa_kernel(SDPBackend.MATH):
        assert_matches_the_mask(attend_packed)


def recomputed(*states, row, sliding_window=None, dropout=0.0):
    documents, spec = inputs_of(row)["documents"], AttentionSpec(SCALE, window=sliding_window, dropout=dropout)
    return opaque.attend(*states, documents.offsets, documents.offsets, spec, documents.prompts)


def test_the_operator_for_compiled_blocks_matches_it():
    assert_matches_the_mask(recomputed, sliding_window=6)


@pytest.mark.parametrize("function", [attend_packed, recomputed])
def test_with_dropout_a_second_answer_sees_its_prompt_and_nothing_of_the_first_answer(function):
    query, key, value = projections(ROW)
    output = function(query, key, value.requires_grad_(), row=ROW, dropout=0.2)
    document, part, _ = places(ROW)
    (gradient,) = torch.autograd.grad(output[(document == 0) & (part == 2)].sum(), value)
    # The last keys have so few queries that all could be dropped.
    assert torch.equal(gradient.flatten(1).any(dim=1)[:50], ((document == 0) & (part != 1))[:50])
    assert not gradient[document > 0].any()


@pytest.mark.parametrize("options", [{}, {"sliding_window": 6}])
def test_one_compiled_graph_serves_rows_of_any_lengths(options):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(packed.attend, dynamic=True, fullgraph=True, backend=backend)
    for row in (ROW, [(5, 3, 11)], [(6,), (13, 2, 2)]):
        assert_matches_the_mask(functools.partial(attend_packed, attend=compiled), row, **options)
    assert len(graphs) == 1


def test_a_row_in_which_nothing_is_shared_is_an_ordinary_row():
    ours, usual = Documents.model_inputs([5, 3], [None, None]), Documents.model_inputs([5, 3])
    assert ours.pop("documents").prompts is usual.pop("documents").prompts is None
    torch.testing.assert_close(ours, usual)


@pytest.mark.parametrize("shared", [(0, 2), (2, 0), (2, 3)])
def test_an_empty_prompt_or_answer_is_refused(shared):
    with pytest.raises(ValueError, match="need a token each"):
        Documents.model_inputs([5], [shared])


def test_attention_that_is_not_causal_is_refused():
    with pytest.raises(packed.UnsupportedAttentionError, match="not causal"):
        attend_packed(*projections(ROW), row=ROW, is_causal=False)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_under_the_strict_check_a_model_gives_each_answer_the_logits_that_it_has_alone(name):
    model, ids = tiny.causal_lm(name).eval(), torch.arange(3, 33)
    prompt, first, second = ids.split([14, 5, 11])
    with torch.no_grad():
        alone = [model(torch.cat([prompt, answer])[None]).logits[0] for answer in (first, second)]
        with transformers_adapter.using_attention(model, packed.PACKED_ATTENTION), packed.strict_attention(model):
            logits = model(ids[None], use_cache=False, **inputs_of([(14, 5, 11)])).logits[0]
    torch.testing.assert_close(logits, torch.cat([alone[0], alone[1][14:]]))


def flash_kernel(query, key, value, offsets, key_offsets, *_, scale, window_size, enable_gqa=False, aligns_last=True):
    """What FlashAttention is documented to compute with more keys than queries. The real one needs a GPU."""
    queries = query.split(offsets.diff().tolist())
    keys, values = (tensor.split(key_offsets.diff().tolist()) for tensor in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        distance = torch.arange(len(q))[:, None] - torch.arange(len(k)) + (len(k) - len(q)) * aligns_last
        mask = (distance >= 0) & (distance <= (len(k) if window_size[0] < 0 else window_size[0]))
        heads = (tensor.transpose(0, 1).float() for tensor in (q, k, v))
        outputs.append(scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype)


@pytest.mark.parametrize("window", [None, 6])
def test_the_gpu_kernel_is_given_the_keys_that_match_the_mask(window, monkeypatch):
    def by_kernel(*states, row, sliding_window):
        inputs, spec = inputs_of(row), AttentionSpec(SCALE, window=sliding_window)
        shared_keys = inputs["key_indices"], inputs["cu_seq_lens_k"]
        assert inputs["max_length_q"] == inputs["cu_seq_lens_k"].diff().max()
        return varlen.attend(*states, inputs["cu_seq_lens_q"], inputs["max_length_q"], spec, shared_keys)

    monkeypatch.setattr(varlen, "varlen_attn", flash_kernel)
    assert_matches_the_mask(by_kernel, sliding_window=window)


@pytest.mark.parametrize(("aligns_last", "head_size", "said"), [(True, 8, "Using"), (False, 16, "Not using")])
def test_its_trial_passes_only_a_kernel_that_aligns_the_last_query_and_key(
    aligns_last, head_size, said, monkeypatch, caplog
):
    """Each case has a head size of its own, since a trial's outcome is remembered."""
    monkeypatch.setattr(varlen, "varlen_attn", functools.partial(flash_kernel, aligns_last=aligns_last))
    monkeypatch.setattr(logging.getLogger("engines"), "propagate", True)
    with caplog.at_level(logging.INFO, "engines"):
        assert varlen.works(torch.device("cpu"), torch.bfloat16, head_size, True, True) == aligns_last
    assert f"{said} variable-length FlashAttention with grouped heads over shared prompts" in caplog.text
