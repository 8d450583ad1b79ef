"""Model parallelism never changes the result: each family, on each layout, matches a plain PyTorch loop."""

import pytest

from tests.support.model_parallel import CLIPPED, PADDED, PIPELINE, TENSOR, Case, assert_match_plain_pytorch, zero
from tests.support.parity import ONE_EPOCH

DEEP = {"num_hidden_layers": 3}
SHARDED = [
    "llama",
    "llama_tied",
    "mistral",
    "qwen2",
    "qwen",
    "classify bert",
    "classify roberta",
    "classify xlm-roberta",
]
STAGED = [
    *SHARDED,
    "gpt2",
    "gpt_neox",
    "classify gpt2",
    "classify distilbert",
    "classify deberta_v2",
    "classify deberta_v3",
]


@pytest.mark.parametrize("name", SHARDED)
def test_tensor_parallelism_matches_plain_pytorch(name, tmp_path):
    tensor = TENSOR | ONE_EPOCH
    assert_match_plain_pytorch(2, [Case(name, tensor), Case(name, tensor | CLIPPED | PADDED)], tmp_path)


@pytest.mark.parametrize("name", STAGED)
def test_a_pipeline_matches_plain_pytorch(name, tmp_path):
    pipeline = PIPELINE | ONE_EPOCH
    assert_match_plain_pytorch(2, [Case(name, pipeline), Case(name, pipeline | CLIPPED | PADDED, DEEP)], tmp_path)


def test_tensor_with_data_parallelism_matches_plain_pytorch(tmp_path):
    cases = [
        Case("llama_tied", TENSOR | CLIPPED),
        Case("classify bert", TENSOR | ONE_EPOCH),
        Case("classify roberta", TENSOR | CLIPPED | zero("zero1") | ONE_EPOCH),
        Case("qwen", TENSOR | CLIPPED | zero("zero2") | {"gradient_checkpointing": True}),
        Case("qwen2", TENSOR | zero("zero2_offload") | ONE_EPOCH),
    ]
    assert_match_plain_pytorch(4, cases, tmp_path)


def test_pipeline_with_data_parallelism_matches_plain_pytorch(tmp_path):
    cases = [
        Case("llama_tied", PIPELINE | CLIPPED),
        Case("gpt2", PIPELINE | CLIPPED | zero("zero1") | {"gradient_checkpointing": True}),
        Case("classify bert", PIPELINE | zero("zero1") | ONE_EPOCH),
        Case("classify roberta", PIPELINE | CLIPPED | ONE_EPOCH),
        Case("classify deberta_v3", PIPELINE | CLIPPED | {"gradient_checkpointing": True} | ONE_EPOCH),
    ]
    assert_match_plain_pytorch(4, cases, tmp_path)


def test_three_stages_match_plain_pytorch(tmp_path):
    three, five = {"pipeline_parallel_size": 3} | CLIPPED, {"num_hidden_layers": 5}
    cases = [
        Case("gpt2", three | {"pipeline_layers": (1, 3, 1), "max_tokens_per_microbatch": 1}, five),
        Case("classify deberta_v2", three, DEEP),
    ]
    assert_match_plain_pytorch(3, cases, tmp_path)
