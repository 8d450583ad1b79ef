"""A job's report.html has its samples or its confusion matrix, and keeps users' text as text."""

import csv
import json
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.classifiers import save_base
from tests.support.clm_job import flags_for
from tests.support.ranks import run_command
from tests.support.report_page import Page
from tests.support.runs import history

MARKUP = """</pre></title><script>alert("x")</script><img src=x onerror='y'>&amp;{{ 7 * 7 }}"""


def test_a_language_models_report_has_its_completions_and_a_command_that_repeats_the_run(tmp_path):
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
