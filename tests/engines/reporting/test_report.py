"""report.html shows what happened, needs nothing else, and keeps users' text as text."""

import csv
import json
import shlex
import shutil
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import engines
from engines.reporting.report import charts
from finetune import cli
from tests.support.classifiers import save_base
from tests.support.clm_job import ROOT, flags_for
from tests.support.ranks import run_command
from tests.support.runs import AUTO, Signal, history, train_here

MARKUP = """</pre></title><script>alert("x")</script><img src=x onerror='y'>&amp;{{ 7 * 7 }}"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.loader(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_endtag(self, tag):
        self.elements.append({"tag": f"/{tag}", "text": ""})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def texts(self, *tags):
        return [element["text"] for element in self.elements if element["tag"] in tags]

    def assert_is_inert(self):
        assert not {element["tag"] for element in self.elements} & {"script", "img", "link", "iframe", "a"}
        assert not [key for element in self.elements for key in element if key in ("src", "href") or key[:2] == "on"]
        assert not any(word in self.texts("style")[0] for word in ("url(", "@import"))


def test_a_resumed_run_has_each_step_once_with_its_checkpoints_and_its_resume(tmp_path):
    settings = {"extras": {"eval_data": [{"input_ids": [1, 2, 3]}]}, "save_total_limit": 1, **AUTO}
    with pytest.raises(engines.TrainingStopped):
        train_here(tmp_path, **settings | {"extras": settings["extras"] | {"callbacks": [Signal(3)]}})
    assert "stopped" in Page(tmp_path / "report.html").texts("td")
    train_here(tmp_path, **settings)
    page, name = Page(tmp_path / "report.html"), tmp_path.name
    assert page.texts("figcaption") == [
        *("Training loss", "Validation loss", "Validation perplexity", "Learning rate"),
        *("Gradient norm, before clipping", "Tokens a second", "Peak memory of the largest rank, GB"),
    ]
    marks = [f"{name}: checkpoint-{step}" for step in (2, 3, 4, 6, 8)] + [
        f"{name}: resumed after step 3, on one device"
    ]
    losses = [f"{name}, step {line['step']}: {line['loss']:.4g}" for line in history(tmp_path) if "loss" in line]
    assert page.texts("title")[1:15] == marks + losses
    assert any(text.startswith("Settings(global_batch_size=4, ") for text in page.texts("pre"))


def test_a_run_that_was_changed_on_the_way_does_not_claim_to_be_repeatable(tmp_path):
    train_here(tmp_path, max_steps=2)
    assert not any("another curve" in text for text in Page(tmp_path / "report.html").texts("p"))
    train_here(tmp_path, max_steps=4, resume_with_changes=True, **AUTO)
    assert any("changed after step 2: " in text for text in Page(tmp_path / "report.html").texts("p"))


def test_a_language_models_report_has_its_answers_and_a_command_that_repeats_the_run(tmp_path):
    rows = [{"prompt": f"\n{MARKUP} {n}", "completion": f"{n}{MARKUP}"} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "run.yaml").write_text(f"max_steps: 2\nchat_template: none\noutput_dir: {tmp_path / 'run'}\n")
    flags = [*flags_for(tmp_path)[:2], "--train_file", tmp_path / "rows.jsonl", "--config", tmp_path / "run.yaml"]
    assert run_command(2, "clm", *flags, "--run_name", MARKUP, "--token", "hf_secret")[0] == [0, 0]
    page = Page(tmp_path / "run/report.html")
    page.assert_is_inert()
    assert page.texts("h1") == [MARKUP]
    assert not any(b"hf_secret" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())

    # A browser drops the first line break in a <pre>.
    prompt, answer, expected, *_ = (text.removeprefix("\n") for text in page.texts("pre"))
    assert (prompt, expected) == (rows[0]["prompt"], rows[0]["completion"] + "<|end|>")
    tokenizer, model = (kind.from_pretrained(tmp_path / "run") for kind in (AutoTokenizer, AutoModelForCausalLM))
    ids = torch.tensor([tokenizer.encode(prompt)])
    plain = tokenizer.decode(model.generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :])
    assert json.loads((tmp_path / "run/sample_answers.json").read_text())["samples"][0]["generated"] == f"{plain}…"
    assert answer.endswith("…")

    (tmp_path / "run.yaml").unlink()
    program, *words = shlex.split(page.texts("pre")[-1].split("\n", 1)[1])
    assert program == "finetune"
    assert run_command(2, *words, "--output_dir", tmp_path / "again")[0] == [0, 0]
    assert history(tmp_path / "again") == history(tmp_path / "run")


@pytest.mark.parametrize("classes", [3, 30])
def test_a_classifiers_report_has_its_confusions_and_says_that_a_target_was_missed(classes, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *((f"t{n}", f"{n % classes}{MARKUP}") for n in range(60))])
    flags = ["--model_name_or_path", save_base(tmp_path / "base"), "--max_steps", 1, "--target_metric", "accuracy=1"]
    data = ["--train_file", tmp_path / "rows.csv", "--validation_file", tmp_path / "rows.csv"]
    assert run_command(1, "classify", *flags, *data, "--output_dir", tmp_path / "run")[0] == [1]
    page = Page(tmp_path / "run/report.html")
    page.assert_is_inert()
    assert {"failed", f"0{MARKUP}"} <= set(page.texts("td", "th"))
    right = sum(int(element["text"] or 0) for element in page.elements if element.get("class") == "right")
    wrong = sum(int(element["text"] or 0) for element in page.elements if element.get("class") == "wrong")
    accuracy = json.loads((tmp_path / "run/all_results.json").read_text())["eval_accuracy"]
    assert (right, wrong) == ((round(60 * accuracy), round(60 * (1 - accuracy))) if classes == 3 else (0, 0))
    assert ("The confusion matrix's largest mistakes" in page.texts("caption")) == (classes == 30)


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
    for words, message in {
        (tmp_path / "checkpoint-2",): f"Did you mean {tmp_path}?",
        (ROOT / "docs",): "is not a run: it has no run.json",
        (tmp_path,): "metrics.jsonl, line 2",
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
