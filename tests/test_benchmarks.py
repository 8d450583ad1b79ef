"""The limit that the benchmark compares speeds with."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.throughput.limit import matrix_flops
from benchmarks.throughput.work import Work
from tests import tiny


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
