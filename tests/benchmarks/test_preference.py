"""The benchmark against DPOTrainer runs, and gives both sides the same work."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu.results import Results
from benchmarks.preference import process
from benchmarks.preference.__main__ import main
from benchmarks.preference.clock import Clock
from benchmarks.preference.trl_adapter import scoring_only_answers
from engines.kernels.probe import probe_model
from tests.support import tiny
from tests.support.ranks import on_ranks

# Model-written.
PAIRS = [{"prompt": f"Count to {n}: ", "chosen": " ".join("12345"[:n]), "rejected": "No."} for n in range(1, 6)]


def run_in_this_process(commands):
    """A new process would take many seconds to import the libraries."""
    with mock.patch.object(process, "on_fresh_ranks", lambda _, function, *arguments: [function(*arguments)]):
        for command in commands:
            main(command)


def test_both_sides_of_the_benchmark_take_the_same_steps(tmp_path, capsys):
    (tmp_path / "pandalm_pairs").mkdir()
    for split, pairs in (("train", PAIRS[:2]), ("test", PAIRS[2:])):
        (tmp_path / f"pandalm_pairs/{split}.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    results, model = Results(tmp_path / "results.jsonl"), tiny.save_causal_lm(tmp_path / "base", num_hidden_layers=1)
    flags = [f"--data={tmp_path}", f"--results={results.path}", f"--model={model}", "--data_sets=pandalm_pairs"]
    flags += ["--precision=fp32", "--global_batch_size=2", "--pairs=2", "--rounds=1", "--patched_rounds=0"]
    on_ranks(1, run_in_this_process, [[command, *flags] for command in ("tune", "speed", "quality")])
    records = results.latest()
    timed = [run["steps"][0] for case, run in records.items() if case.startswith("speed")]
    held_out = [run["held_out"] for case, run in records.items() if case.startswith("quality")]
    for first, second in (timed, held_out):
        for metric in ("loss", "logps/chosen", "logps/rejected", "rewards/margins"):
            assert first[metric] == pytest.approx(second[metric], abs=1e-4), metric

    # Nothing is measured twice.
    main(["speed", *flags])
    assert results.latest() == records
    assert "| ds-finetune |" in capsys.readouterr().out


def test_a_probe_model_does_not_start_the_clock():
    model, ids, clock = tiny.causal_lm(vocab_size=2000), torch.tensor([[1, 2]]), Clock()
    with clock.waiting_for_a_forward_pass():
        probe_model(model)(input_ids=ids)
        assert not hasattr(clock, "started")
        model(input_ids=ids)
        started = clock.started
        model(input_ids=ids)
    assert clock.started == started


def flops_of_trls_forward_pass():
    from trl.trainer.utils import add_fused_lm_head

    model, ids = tiny.causal_lm(), torch.arange(10)[None]
    add_fused_lm_head(model)
    flops = []
    for patch in (nullcontext(), scoring_only_answers()):
        with patch, FlopCounterMode(display=False) as counter:
            model(input_ids=ids, labels=ids.masked_fill(ids < 7, -100), fused_lm_head=True)
        flops.append(counter.get_total_flops())
    return flops, model.lm_head.weight.numel()


def test_the_patch_spares_trl_the_logits_of_a_prompt():
    (((plain, patched), output_weights),) = on_ranks(1, flops_of_trls_forward_pass)
    assert plain - patched == 2 * 6 * output_weights
