"""The manual's links lead somewhere, its flags are current, and its scripts run."""

import os
import re
import runpy

import pytest
import torch

import engines
from tests.support.clm_job import ROOT
from tests.support.manual import PAGES
from tests.support.ranks import on_ranks


def test_the_page_of_flags_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_flags.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run python docs/generate_flags.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def run_in(folder, code):
    os.chdir(folder)
    exec(code, names := {})
    return names["model"].state_dict() if "config" in names else None


def scripts_under(title):
    section = (ROOT / "docs/python.md").read_text("utf-8").partition(f"\n## {title}")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


@pytest.mark.parametrize("function", [name for name in engines.__all__ if name.startswith("train")])
def test_each_training_function_has_an_example_that_runs_and_learns(function, tmp_path):
    """Each ends with an assertion of its own."""
    (script,) = scripts_under(f"`{function}`")
    on_ranks(1 if function in ("train", "train_clm") else 2, run_in, tmp_path, script, timeout=300)
    assert len(list(tmp_path.rglob("report.html"))) == 1


def run_the_plain_loop(folder, code):
    from engines.backends.zero import deepspeed_adapter
    from engines.distributed import world

    # Left to itself, DeepSpeed would first compile for a minute.
    deepspeed_adapter.join(world.launched(60))
    return run_in(folder, code)


def test_a_deepspeed_loop_that_is_moved_over_ends_with_the_same_weights(tmp_path):
    before, after = scripts_under("Moving a DeepSpeed loop")
    theirs, ours = on_ranks(2, run_the_plain_loop, tmp_path, before), on_ranks(2, run_in, tmp_path, after)
    # The label is the sign of the inputs' sum, so training makes every input count for class 1.
    assert ours[0]["weight"].diff(dim=0).mean() > 0.2
    torch.testing.assert_close(ours[0], theirs[0])


def test_the_example_of_a_callers_metrics_runs(tmp_path):
    (script,) = scripts_under("Metrics of your own")
    on_ranks(1, run_in, tmp_path, script)
    assert any("eval_auc" in path.read_text() for path in tmp_path.rglob("metrics.jsonl"))
