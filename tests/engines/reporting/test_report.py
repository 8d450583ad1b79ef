"""report.html shows what happened in a run."""

import shutil

import pytest

import engines
from engines.reporting.report import charts
from finetune import cli
from tests.support.clm_job import ROOT
from tests.support.report_page import Page
from tests.support.runs import AUTO, Signal, history, train_here


def test_a_resumed_run_has_each_step_once_with_its_checkpoints_and_its_resume(tmp_path):
    settings = {"extras": {"eval_data": [{"input_ids": [1, 2, 3]}]}, "save_total_limit": 1, **AUTO}
    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path, **settings | {"extras": settings["extras"] | {"callbacks": [Signal(3)]}})
    assert "stopped" in Page(tmp_path / "report.html").texts("td")
    train_here(tmp_path, **settings)
    page, name = Page(tmp_path / "report.html"), tmp_path.name
    assert page.texts("figcaption") == [
        *("Training and validation loss", "Validation perplexity", "Learning rate"),
        *("Gradient norm, before clipping", "Tokens per second", "Peak memory of the largest rank, GB"),
    ]
    marks = [f"{name}: checkpoint-{step}" for step in (2, 3, 4, 6, 8)] + [
        f"{name}: resumed after step 3, on one device"
    ]
    losses = [f"{name}, step {line['step']}: {line['loss']:.4g}" for line in history(tmp_path) if "loss" in line]
    assert page.texts("title")[1:15] == marks + losses
    assert page.texts("title")[15] == f"{name}, validation at step 8: {history(tmp_path)[-1]['eval_loss']:.4g}"
    assert any(text.startswith("Settings(global_batch_size=4, ") for text in page.texts("pre"))


def test_a_run_that_was_changed_on_the_way_does_not_claim_to_be_repeatable(tmp_path):
    train_here(tmp_path, max_steps=2)
    assert not any("another curve" in text for text in Page(tmp_path / "report.html").texts("p"))
    train_here(tmp_path, max_steps=4, resume_with_changes=True, **AUTO)
    assert any("changed after step 2: " in text for text in Page(tmp_path / "report.html").texts("p"))


def test_runs_are_overlaid_though_one_is_older_and_was_killed_within_a_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_here(tmp_path / "a/run", max_steps=3)
    old = shutil.copytree(tmp_path / "a/run", tmp_path / "b/run", ignore=shutil.ignore_patterns("events.*", "all_*"))
    (old / "metrics.jsonl").write_bytes((old / "metrics.jsonl").read_bytes()[:-20])
    assert cli.main(["report", "a/run", "b/run"]) == 0
    page = Page(tmp_path / "report.html")
    lines = [element["points"].split() for element in page.elements if element["tag"] == "polyline"]
    assert [len(points) for points in lines] == [3, 2] * 3 + [3] * 2
    assert page.texts("th")[:2] == ["a/run", "b/run"]


def test_what_is_not_a_run_or_is_damaged_exits_2(tmp_path, capsys):
    train_here(tmp_path, max_steps=2)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\nrubbish\n')
    assert cli.main(["report", str(tmp_path)]) == 0
    assert "metrics.jsonl has damaged lines, which the report and the trackers leave out: 2." in capsys.readouterr().err
    (tmp_path / "all_results.json").write_text("rubbish")
    for words, message in {
        (tmp_path / "checkpoint-2",): f"Did you mean {tmp_path}?",
        (ROOT / "docs",): "is not a run: it has no run.json",
        (tmp_path,): "all_results.json is damaged",
        (tmp_path, "--output_file", tmp_path / "run.json"): "must end in .html",
    }.items():
        assert cli.main(["report", *map(str, words)]) == 2
        assert message in capsys.readouterr().err


def test_a_long_run_is_thinned_and_keeps_its_one_spike():
    points = [(step, 9.0 if step == 77_777 else 2.0) for step in range(1, 200_001)]
    chart = charts.chart("Loss", {0: points}, 200_000)
    heights = [float(point.split(",")[1]) for point in chart.lines[0].band.split()]
    ticks = {label: y for y, label in chart.y_ticks}
    assert len(heights) == 600
    assert min(heights) == pytest.approx((ticks["8"] + ticks["10"]) / 2, abs=0.1)


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1.0, 1e-9], [1e-30, 1e300], [1e-7, 2e-7]])
def test_any_finite_values_lie_within_a_chart(values):
    (line,) = charts.chart("", {0: list(enumerate(values, start=1))}, len(values)).lines
    assert all(charts.TOP <= dot.y <= charts.BOTTOM for dot in line.dots)
