"""The manual's Python scripts run. A block is a script if its last line is an assertion; the others are fragments."""

import os
import re
from itertools import pairwise

import pytest
import torch

import engines
from tests.support.manual import PAGES, blocks_in, name_of
from tests.support.ranks import on_ranks

SCRIPTS = {
    f"{name_of(page)}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks_in(page, "python"), start=1)
    if code.splitlines()[-1].startswith("assert ")
}
TRAINING_FUNCTIONS = {name for name in engines.__all__ if name.startswith("train")}


def training_calls(code):
    return [name for name in re.findall(r"(\w+)\(", code) if name in TRAINING_FUNCTIONS]


def run_in(folder, code):
    os.chdir(folder)
    exec(code, names := {})
    return names


def run_script(folder, code):
    run_in(folder, code)


def test_each_training_function_and_compute_metrics_has_a_script():
    assert {name for code in SCRIPTS.values() for name in training_calls(code)} == TRAINING_FUNCTIONS
    assert any("compute_metrics=" in code for code in SCRIPTS.values())


@pytest.mark.parametrize("code", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_passes_its_own_assertion_and_leaves_a_report_of_each_run(code, tmp_path):
    calls = training_calls(code)
    ranks = 2 if any(name.endswith(("_dist", "_ds")) for name in calls) else 1
    on_ranks(ranks, run_script, tmp_path, code, timeout=300)
    assert len(list(tmp_path.rglob("report.html"))) == len(calls)
    for metric in re.findall(r'metrics\["(eval_\w+)"\]', code):
        assert any(metric in path.read_text() for path in tmp_path.rglob("metrics.jsonl"))


def weights_after(folder, code):
    return run_in(folder, code)["model"].state_dict()


def weights_after_the_plain_loop(folder, code):
    from engines.backends.zero import deepspeed_adapter
    from engines.distributed import world

    # Left to itself, DeepSpeed would first compile for a minute.
    deepspeed_adapter.join(world.launched(60))
    return weights_after(folder, code)


def test_a_deepspeed_loop_that_is_moved_over_ends_with_the_same_weights(tmp_path):
    neighbours = (pair for page in PAGES for pair in pairwise(blocks_in(page, "python")))
    ((before, after),) = [pair for pair in neighbours if "deepspeed.initialize(" in pair[0]]
    theirs, _ = on_ranks(2, weights_after_the_plain_loop, tmp_path, before)
    ours, _ = on_ranks(2, weights_after, tmp_path, after)
    # The label is the sign of the inputs' sum, so training makes every input count for class 1.
    assert ours["weight"].diff(dim=0).mean() > 0.2
    torch.testing.assert_close(ours, theirs)
