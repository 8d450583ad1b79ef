"""What only a CUDA device can show: the variable-length kernel, fp16, NCCL, and pinned offload."""

import pytest
import torch

import engines
from engines.objectives import attention
from tests import tiny
from tests.checkpoints.runs import history, train
from tests.engines.layouts import LAYOUTS
from tests.engines.reference import assert_same_curve, assert_same_weights, plain_training, sgd
from tests.engines.test_parity import PLAIN, RATE, trained
from tests.parallel.runs import PIPELINE, TENSOR
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu
RANKS = min(max(torch.cuda.device_count(), 1), 2)


def on_every_layout(folder, settings):
    return {layout: trained(layout, "llama_tied", 10, folder / layout, settings) for layout in LAYOUTS}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_layout_on_a_gpu_matches_plain_pytorch_on_the_cpu(precision, tmp_path):
    model = tiny.causal_lm("llama_tied")
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(RATE))
    settings = {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    outcomes, *_ = on_ranks(RANKS, on_every_layout, tmp_path, settings, gpu=True, timeout=500)
    for lines, weights in outcomes.values():
        assert_same_curve(lines, expected, 1e-5 if precision == "fp32" else 0.02)
        if precision == "fp32":
            assert_same_weights(weights, model.state_dict())


def with_the_model_cut(folder, settings):
    layouts = [("ddp", TENSOR), ("zero2", TENSOR), ("ddp", PIPELINE), ("zero1", PIPELINE)]
    return [
        trained(layout, "llama_tied", 10, folder / str(n), settings | cut)[0] for n, (layout, cut) in enumerate(layouts)
    ]


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_shards_and_stages_on_gpus_match_plain_pytorch_on_the_cpu(precision, tmp_path):
    model = tiny.causal_lm("llama_tied")
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(RATE))
    settings = {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    for lines in on_ranks(2, with_the_model_cut, tmp_path, settings, gpu=True, timeout=500)[0]:
        assert_same_curve(lines, expected, 1e-5 if precision == "fp32" else 0.02)


@pytest.mark.parametrize("window", [None, 8])
def test_attention_over_a_pack_equals_attention_over_each_document(window, caplog):
    lengths = [40, 1, 23]
    query, key, value = torch.randn(3, 1, 4, sum(lengths), 64, device="cuda", dtype=torch.bfloat16)
    inputs = attention.Documents.model_inputs(lengths)
    inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_q"].cuda()
    packed, _ = attention.attend(torch.nn.Identity(), query, key, value, None, sliding_window=window, **inputs)
    assert "the variable-length kernel failed" not in caplog.text
    document = torch.arange(3).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(sum(lengths))[:, None] - torch.arange(sum(lengths))
    mask = (document[:, None] == document) & (distance >= 0) & (distance < (window or 64))
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask.cuda())
    torch.testing.assert_close(packed.float(), expected.transpose(1, 2), atol=0.03, rtol=0.03)


def with_a_scale_that_overflows(folder):
    config = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 24}}
    settings = {"deepspeed": config, "bf16": None, "max_steps": 20}
    train("zero2", folder / "unbroken", settings)
    train("zero2", folder / "resumed", settings | {"resume_from_checkpoint": folder / "unbroken/checkpoint-4"})


def test_fp16_finds_its_loss_scale_and_carries_it_over_a_resume(tmp_path):
    on_ranks(RANKS, with_a_scale_that_overflows, tmp_path, gpu=True, timeout=500)
    unbroken, resumed = history(tmp_path / "unbroken"), history(tmp_path / "resumed")
    assert unbroken[0]["skipped"]
    assert "skipped" not in unbroken[-1]
    assert [line["loss_scale"] for line in resumed] == [line["loss_scale"] for line in unbroken]


def test_a_checkpoint_from_a_gpu_resumes_on_the_cpu(tmp_path):
    on_ranks(RANKS, train, "zero3_offload", tmp_path / "gpu", gpu=True, timeout=500)
    on_ranks(1, train, "ddp", tmp_path / "cpu", {"resume_from_checkpoint": tmp_path / "gpu/checkpoint-4"})
    assert_same_curve(history(tmp_path / "cpu"), history(tmp_path / "gpu"))


def test_bf16_is_the_default_where_the_gpu_has_it(tmp_path, caplog):
    caplog.set_level("INFO", "engines")
    engines.train_clm(tiny.causal_lm(), tiny.rows(4), engines.Settings(**PLAIN, output_dir=tmp_path))
    assert ("in bf16" in caplog.text) == torch.cuda.is_bf16_supported(including_emulation=False)


def test_tf32_follows_fp32_and_lasts_only_for_the_run(tmp_path):
    settings = engines.Settings(**PLAIN, bf16=False, tf32=True, output_dir=tmp_path)
    expected = plain_training(tiny.causal_lm(), tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(RATE))
    assert_same_curve(engines.train_clm(tiny.causal_lm(), tiny.rows(10), settings).history, expected, 0.005)
    assert torch.get_float32_matmul_precision() == "highest"
