"""--profile: one trace with all the ranks, on one clock."""

import json
import logging
import time

import pytest

from tests.support import tiny
from tests.support.model_parallel import PIPELINE, TENSOR
from tests.support.ranks import Ranks
from tests.support.runs import assert_identical, train

PROFILED = {"profile": True, "profile_steps": 2, "save_steps": 0}
# In microseconds. On a busy machine, a rank can be kept from reading its clock for so long.
SLACK = 50_000
RUNS = {
    "pipeline": ("ddp", PIPELINE),
    "tensor": ("ddp", TENSOR),
    "zero": ("zero2", {"profile_mode": "full"}),
    "short": ("ddp", {"max_steps": 1}),
}


def profile_each(folder):
    import torch.distributed as dist

    logging.basicConfig(level=logging.INFO)
    # Evaluations between the recorded steps are no part of them.
    scored, often = {"eval_data": tiny.rows(3)}, {"eval_steps": 1}
    train("ddp", folder / "plain", PIPELINE | often | {"save_steps": 0}, scored)
    # As on another machine, whose clock started at another time.
    clock, lead = time.perf_counter, 1000 * dist.get_rank()
    time.perf_counter = lambda: clock() + lead
    for name, (layout, settings) in RUNS.items():
        train(layout, folder / name, PROFILED | often | settings, scored)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    with Ranks(2, profile_each, folder) as ranks:
        assert ranks.outcomes() == [None, None]
        (folder / "output.txt").write_text(ranks.output())
    return folder


def spans(folder, rank, name=""):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["pid"] == rank and event["name"].startswith(name)]


def test_a_pipelines_trace_has_every_micro_batchs_passes_and_transfers_on_one_clock(folder):
    run = folder / "pipeline"
    for rank in range(2):
        assert [span["name"] for span in spans(run, rank, "step")] == ["step 2", "step 3"]
        assert {span["cat"] for span in spans(run, rank)} == {"step", "data", "compute", "send", "receive", "wait"}
    sent, received = spans(run, 0, "send activations"), spans(run, 1, "receive activations")
    # Steps of four examples and of two.
    assert [span["args"]["micro_batch"] for span in sent] == [0, 1, 2, 3, 0, 1]
    last = spans(run, 0, "step")[-1]
    for send, receive in zip(sent, received, strict=True):
        assert send["ts"] - SLACK < receive["ts"] < last["ts"] + last["dur"] + SLACK
    assert_identical(run, folder / "plain")
    assert "rank 1, stage 1" in (folder / "output.txt").read_text()


def test_tensor_parallelisms_trace_has_two_sums_a_layer_each_way(folder):
    passes = len(spans(folder / "tensor", 1, "forward"))
    for what in ("outputs", "gradients"):
        assert len(spans(folder / "tensor", 1, f"add up the shards' {what}")) == 2 * 2 * passes > 0


def test_the_full_mode_puts_each_ranks_operators_within_its_passes(folder):
    for rank in range(2):
        matmuls = spans(folder / "zero", rank, "aten::mm")
        assert matmuls
        passes = spans(folder / "zero", rank, "forward") + spans(folder / "zero", rank, "backward")
        assert all(any(0 < matmul["ts"] - each["ts"] < each["dur"] for each in passes) for matmul in matmuls)
    assert "The operators' own time" in (folder / "output.txt").read_text()


def test_a_run_of_one_step_has_that_step_profiled(folder):
    assert [span["name"] for span in spans(folder / "short", 1, "step")] == ["step 1"]
