"""Whole bf16 steps on a fake GPU. One that mixes devices fails there, as it would on a real one."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.trace import counts, h100
from benchmarks.trace.cases import TraceCase
from benchmarks.trace.tracer import Tracer, c_compiler
from tests.benchmarks import planted

# The state, the activations and DeepSpeed's buckets are each over a tenth of the peak, wherever there are any.
SIZES = "num_hidden_layers=2,vocab_size=8192,hidden_size=768,intermediate_size=3072,num_attention_heads=12"
MODELS = {"clm": f"135M,{SIZES},tokens=3072", "classify": f"bert,{SIZES},tokens=6144"}
MODELS["seq2seq"] = "t5,num_layers=1,vocab_size=512,micro_batches=1,tokens=8192"
# A fifteenth of SmolLM2-135M, with as large a fraction of its parameters in the embeddings.
SLICE_OF_SMOLLM2 = TraceCase.parse("135M,zero2,num_hidden_layers=2,vocab_size=3280")
ADAMS_STATE = 8


@pytest.fixture(scope="module")
def tracer():
    if c_compiler() is None:
        pytest.skip("no C compiler to build the stand-in for the CUDA driver with")
    with Tracer() as tracer:
        yield tracer


# `python -m benchmarks.trace` takes any other combination.
@pytest.mark.parametrize(
    ("job", "layout"),
    [
        ("clm", ""),
        ("clm", ",zero1,ranks=8"),
        ("clm", ",zero2,ranks=8,micro_batches=1"),
        ("clm", ",zero2_offload"),
        ("clm", ",zero3_offload,ranks=8"),
        ("classify", ",lora,micro_batches=1"),
        ("classify", ",zero3,ranks=8,micro_batches=1"),
        ("seq2seq", ""),
    ],
)
def test_a_step_mixes_no_devices_and_takes_the_memory_that_the_plan_says(job, layout, tracer):
    case = TraceCase.parse(MODELS[job] + layout)
    trace, plan = tracer.trace(case), tracer.planned(case)
    assert plan["tensors"] == pytest.approx(trace.peak, rel=0.1)
    if case.ranks > 1:
        assert 0 < len(trace.host_collectives) <= 2
    if "offload" in layout:
        offloaded = (plan["host"] - tracer.planned(replace(case, deepspeed="zero2"))["host"]) / case.ranks
        assert offloaded == pytest.approx(trace.pinned + ADAMS_STATE * trace.trainable / case.ranks, rel=0.1)


@pytest.mark.parametrize(
    "layout",
    [
        "qlora,num_hidden_layers=3,vocab_size=8192,tokens=32768,length=32768",
        "zero3,ranks=8,sequence_parallel_size=8,num_hidden_layers=4,tokens=500000,length=500000",
    ],
    ids=["one", "eight"],
)
def test_a_long_step_is_tiled_and_offloaded_without_waits_in_the_memory_that_the_plan_says(layout, tracer):
    case = TraceCase.parse(f"8B,micro_batches=1,offload_activations,{layout}")
    trace, plan = tracer.trace(case), tracer.planned(case)
    assert plan["tensors"] == pytest.approx(trace.peak, rel=0.1)
    own_tokens, config = case.tokens // case.sequence_parallel_size, case.config
    assert trace.pinned == pytest.approx(config["num_hidden_layers"] * own_tokens * config["hidden_size"] * 2, rel=0.03)
    largest = max(math.prod(shape) for kernel in trace.kernels for shape in kernel.shapes)
    assert largest < own_tokens * config["intermediate_size"]
    assert not [source for _, source in trace.waits if source.startswith("engines/kernels")]


def test_a_model_too_large_for_the_flat_gradient_is_planned_with_zero2s_buckets(tracer):
    case = TraceCase.parse("70B,zero2,ranks=8,num_hidden_layers=2,tokens=16384")
    trace, plan = tracer.trace(case), tracer.planned(case)
    assert plan["gradients"] == 4 * trace.trainable / case.ranks
    assert plan["tensors"] == pytest.approx(trace.peak, rel=0.1)


def test_a_zero2_step_moves_few_bytes_for_each_parameter_and_seldom_waits(tracer):
    moved, waits = counts.bytes_per_parameter(tracer, SLICE_OF_SMOLLM2), counts.waits(tracer, SLICE_OF_SMOLLM2)
    assert sum(moved.micro_batch.values()) <= 14, moved.micro_batch
    assert sum(moved.step.values()) <= 45, moved.step
    assert sum(size for (name, _), size in moved.step.items() if "adam" in name) == pytest.approx(16, rel=0.01)
    assert not waits.micro_batch
    assert 0 < sum(waits.step.values()) <= 4, waits.step


def test_the_loss_moves_few_bytes_for_each_logit(tracer):
    moved = counts.bytes_per_logit(tracer, TraceCase.parse("135M"))
    assert sum(moved.values()) <= 12, moved
    # It takes the bf16 logits, and returns their gradient in their place.
    assert sum(size for (name, _), size in moved.items() if name == "liger_cross_entropy_kernel") == 4


@pytest.mark.parametrize(
    ("words", "passes_over_the_logits"), [("dpo", 2), ("dpo,lora", 1), ("reward", 0)], ids=["full", "lora", "reward"]
)
def test_a_step_on_pairs_mixes_no_devices_and_waits_only_at_its_end(words, passes_over_the_logits, tracer):
    case = TraceCase.parse(f"tiny,num_hidden_layers=1,tokens=32,length=16,{words}")
    trace = tracer.trace(case)
    # For the loss, the pairs' metrics and the gradient norm. A wait in a micro-batch would occur twice.
    assert len(trace.waits) == len(set(trace.waits)) <= 3, trace.waits
    launches = Counter(kernel.name for kernel in trace.kernels)
    assert launches["_varlen_attn"] == launches["_varlen_attn_backward"] == case.micro_batches
    assert launches["liger_cross_entropy_kernel"] == passes_over_the_logits * case.micro_batches
    # Each prompt's queries are computed once.
    assert {kernel.shapes[0][0] for kernel in trace.kernels if kernel.kind == "attention"} == {case.tokens}


@pytest.mark.parametrize(
    "words",
    [
        *(f"bert,num_hidden_layers=1,micro_batches=1,tokens=256,{job}" for job in ("tag", "qa", "mlm")),
        MODELS["seq2seq"],
    ],
    ids=["tag", "qa", "mlm", "seq2seq"],
)
def test_an_encoders_step_mixes_no_devices_waits_only_at_its_end_and_fuses_attention(words, tracer):
    trace = tracer.trace(TraceCase.parse(words))
    # For the loss and the gradient norm.
    assert len(trace.waits) == 2, trace.waits
    names = {kernel.name for kernel in trace.kernels}
    assert "_scaled_dot_product_efficient_attention_backward" in names
    assert "bmm" not in names


def test_the_modelled_work_is_six_operations_for_each_weight_and_token_and_that_of_attention(tracer):
    case = TraceCase.parse(MODELS["clm"])
    trace, config = tracer.trace(case), case.config
    attention = 6 * config["num_hidden_layers"] * config["hidden_size"] * case.length
    expected = (6 * trace.parameters + attention) * case.micro_batches * case.tokens
    assert h100.modelled(trace, case).flops == pytest.approx(expected, rel=0.01)


def test_a_planted_host_tensor_is_an_error(tracer):
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        tracer.trace(TraceCase.parse("tiny"), planted.a_host_tensor)


def test_a_planted_read_of_a_value_is_a_wait_in_each_micro_batch(tracer):
    trace = tracer.trace(TraceCase.parse("tiny,num_hidden_layers=1"), planted.a_read_of_a_value)
    assert sum(source.startswith("tests/benchmarks/planted.py") for _, source in trace.waits) == 2
