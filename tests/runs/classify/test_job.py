"""`finetune classify` from the flags to the output folder."""

import json

import pytest
import torch
from torch.nn.functional import cross_entropy

from engines import UsageError
from finetune.classify import main
from tests.support import tiny
from tests.support.classifiers import plain_logits
from tests.support.ranks import run_command
from tests.support.tickets import LEARNS, tickets, write_csv


def read_json(path):
    return json.loads(path.read_text())


def test_the_saved_model_gives_the_reported_scores_with_plain_transformers(trained):
    metrics, rows = read_json(trained / "run/all_results.json"), tickets(11, start=100)[1:]
    names = read_json(trained / "run/config.json")["id2label"]
    assert names == {"0": "billing", "1": "bug", "2": "shipping"}
    logits = plain_logits(trained / "run", [row[1] for row in rows], truncation=True, max_length=16)
    truth = torch.tensor([list(names.values()).index(row[3]) for row in rows])
    assert metrics["test_loss"] == pytest.approx(cross_entropy(logits, truth).item(), rel=1e-4)
    assert metrics["test_confusion_matrix"] == {
        "billing": {"billing": 6},
        "bug": {"bug": 3},
        "shipping": {"shipping": 2},
    }
    assert (metrics["train_samples"], metrics["eval_samples"], metrics["test_samples"]) == (36, 12, 11)


def test_the_test_set_is_scored_with_the_best_model(trained):
    metrics = read_json(trained / "run/all_results.json")
    lines = map(json.loads, (trained / "run/metrics.jsonl").read_text().splitlines())
    evaluations = [line for line in lines if "eval_loss" in line]
    best = max(evaluations, key=lambda line: line["eval_accuracy"])
    assert len(evaluations) == 4
    assert metrics["best_step"] == best["step"] < metrics["step"]
    assert metrics["eval_loss"] == pytest.approx(best["eval_loss"])


def test_a_run_ends_with_its_size_speed_and_memory(trained):
    output = (trained / "output.txt").read_text()
    for phrase in (
        "packed",
        "truncated to 16 tokens",
        "examples/s",
        "parameters.",
        "Peak memory of each rank",
        "is met",
    ):
        assert phrase in output


def test_evaluation_alone_reads_the_data_as_the_model_was_trained(trained, tmp_path):
    """The file lacks a class, so its own labels would number the others wrongly."""
    rows = [row for row in tickets(11, start=100) if row[3] != "billing"]
    flags = ("--validation_file", write_csv(tmp_path / "part.csv", rows), "--test_file", trained / "test.csv")
    statuses, output = run_command(
        1,
        "classify",
        "--model_name_or_path",
        trained / "run",
        *flags,
        "--output_dir",
        tmp_path / "out",
        *LEARNS[-2:],
        "--target_metric",
        "loss=0",
    )
    metrics = read_json(tmp_path / "out/all_results.json")
    assert metrics["eval_confusion_matrix"] == {"bug": {"bug": 3}, "shipping": {"shipping": 2}}
    assert metrics["test_loss"] == pytest.approx(read_json(trained / "run/all_results.json")["test_loss"], rel=1e-5)
    assert statuses == [1]
    assert "--target_metric is missed: eval_loss is" in output


def test_a_missed_target_fails_the_run_and_keeps_the_model(tmp_path):
    """On a decoder that was published with no padding token, and a regression on pairs."""
    base = tiny.save_causal_lm(tmp_path / "base")
    rows = [["sentence1", "sentence2", "score"], *([f"a{n}", "b" * n, n / 4] for n in range(1, 8))]
    data = write_csv(tmp_path / "pairs.csv", rows)
    statuses, output = run_command(
        2,
        "classify",
        "--model_name_or_path",
        base,
        "--train_file",
        data,
        "--validation_file",
        data,
        "--max_steps",
        1,
        "--bf16",
        "false",
        "--target_metric",
        "mse=0.001",
        "--output_dir",
        tmp_path / "run",
    )
    assert statuses == [1, 1]
    assert output.count("--target_metric is missed: eval_mse is") == 1
    assert read_json(tmp_path / "run/run.json")["status"] == "failed"
    first, second, values = zip(*rows[1:], strict=True)
    error = (plain_logits(tmp_path / "run", list(first), list(second))[:, 0] - torch.tensor(values)).square().mean()
    assert read_json(tmp_path / "run/all_results.json")["eval_mse"] == pytest.approx(error.item(), rel=1e-5)


def test_numbered_labels_keep_their_meaning_in_a_later_evaluation(base, tmp_path):
    """The training file counts from 1, which the later one does not show."""
    (tmp_path / "class.txt").write_text("low\nmiddle\nhigh\n")
    (tmp_path / "train.txt").write_text("".join(f"some words, {n}\t{1 + n % 3}\n" for n in range(9)))
    (tmp_path / "later.txt").write_text("".join(f"other words, {n}\t1\n" for n in range(4)))
    run, out = str(tmp_path / "run"), str(tmp_path / "out")
    main(["--model_name_or_path", str(base), "--train_file", str(tmp_path / "train.txt"), "--output_dir", run])
    main(["--model_name_or_path", run, "--test_file", str(tmp_path / "later.txt"), "--output_dir", out])
    assert list(read_json(tmp_path / "out/all_results.json")["test_confusion_matrix"]) == ["low"]
    (tmp_path / "class.txt").write_text("high\nmiddle\nlow\n")
    with pytest.raises(UsageError, match="numbers the classes as high, middle, low, but the model as low, middle"):
        main(["--model_name_or_path", run, "--test_file", str(tmp_path / "later.txt"), "--output_dir", f"{out}2"])


def test_mnli_is_scored_on_both_its_sets(base, shared_data, tmp_path):
    flags = ["--task_name", "mnli", "--data_dir", shared_data / "glue", "--max_length", 32, "--max_steps", 1]
    main(list(map(str, ["--model_name_or_path", base, *flags, "--output_dir", tmp_path / "run"])))
    alone = ["--model_name_or_path", tmp_path / "run", "--do_train", "false", "--output_dir", tmp_path / "alone"]
    main(list(map(str, [*alone, *flags, "--target_metric", "accuracy=0"])))
    after, again = (read_json(tmp_path / name / "all_results.json") for name in ("run", "alone"))
    for name in ("matched", "mismatched"):
        assert after[f"eval_{name}_samples"] == 1
        assert again[f"eval_{name}_loss"] == pytest.approx(after[f"eval_{name}_loss"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_file TRAIN", "data is named, but no model"),
        ("--model_name_or_path BASE", "a model is named, but no data"),
        ("--model_name_or_path BASE --validation_file TRAIN", "is not a trained classifier"),
        ("--model_name_or_path RUN --train_file TRAIN --do_train false", "nothing to train on or to evaluate"),
        ("JOB --target_metric f1=0.5", "--target_metric needs data to evaluate on"),
        ("JOB --validation_file TRAIN --target_metric pearson=0.5", "this task has no pearson. It has accuracy, f1"),
        ("JOB --validation_file TRAIN --target_metric test_f1=0.5", "this task has no test_f1"),
        ("JOB --validation_file TRAIN --target_metric f1=86", "f1 is at most 1"),
        ("JOB --target_metric 0.86", "takes a name and a number"),
        ("JOB --class_weights 1 2", "2 class weights for 3 classes"),
        ("JOB --class_weights sales=2", 'there is no class "sales"'),
        ("JOB --class_weights heavy", "must be `balanced`"),
    ],
)
def test_wrong_flags_are_refused_before_any_weights_load(flags, message, base, trained, tmp_path):
    weightless = tmp_path / "base"
    weightless.mkdir()
    for file in base.glob("*.json"):
        (weightless / file.name).write_bytes(file.read_bytes())
    flags = flags.replace("JOB", "--model_name_or_path BASE --train_file TRAIN --label_column team")
    words = {"BASE": weightless, "RUN": trained / "run", "TRAIN": trained / "train.csv"}
    with pytest.raises(UsageError, match=message):
        main([*(str(words.get(word, word)) for word in flags.split()), "--output_dir", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
