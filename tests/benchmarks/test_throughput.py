"""The limit that the benchmark compares speeds with, and its stopwatch."""

import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.throughput.limit import matrix_flops
from benchmarks.throughput.stopwatch import Stopwatch
from benchmarks.throughput.work import Work
from tests.support import tiny
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("lora_r", [None, 4])
def test_the_limit_has_the_flops_that_torch_counts_but_for_the_masked_half_of_attention(lora_r, tmp_path):
    model, ids = tiny.causal_lm(num_hidden_layers=12), torch.arange(100)[None]
    model.config.save_pretrained(tmp_path)
    model.set_attn_implementation("eager")
    if lora_r:
        model = get_peft_model(model, LoraConfig(r=lora_r, target_modules="all-linear"))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    counted = counter.get_total_flops() - counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2
    rows = [{"input_ids": ids[0].tolist(), "labels": ids[0].tolist()}]
    work = Work("clm", str(tmp_path), {}, batch=1, steps=1, lora_r=lora_r, rows=rows)
    assert matrix_flops(work) == pytest.approx(counted, rel=0.02)


def with_and_without_the_stopwatch():
    def gradient():
        model, ids = tiny.causal_lm("qwen2").bfloat16(), torch.arange(50)[None]
        model(input_ids=ids, labels=ids).loss.backward()
        return torch.cat([parameter.grad.float().flatten() for parameter in model.parameters()])

    plain, stopwatch, start = gradient(), Stopwatch(widens=True), time.time()
    with stopwatch.running():
        timed = gradient()
    end = time.time()
    return plain, timed, end - start, [stopwatch.seconds(kind, start, end) for kind in ("matmul", "attention")]


def test_the_stopwatch_sees_matmuls_and_attention_and_changes_only_their_rounding():
    ((plain, timed, seconds, parts),) = on_ranks(1, with_and_without_the_stopwatch)
    assert (timed - plain).norm() < 0.01 * plain.norm()
    assert 0 < min(parts) < sum(parts) < seconds
