"""A split run is ordinary training of the same model, with its bottleneck if it has one."""

import csv
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import engines
from tests.support import classifiers
from tests.support.classifiers import loss_of
from tests.support.plain_bottlenecks import BottleneckClassifier
from tests.support.plain_peft import saved_weights
from tests.support.ranks import run_command
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history, weights
from tests.support.sides import DROPOUT, LR, PLAIN, Setup, base_of
from tests.support.tickets import TEAMS, tickets, write_csv

NAMES = ["bert", "roberta", "distilbert"]


def assert_follows(setup, name, model):
    expected = classifiers.plain_training(model, setup.rows(), loss_of, lr=LR, max_norm=0.3)
    assert max(line["grad_norm"] for line in expected) > 0.3
    lines = history(setup.folder / name)
    assert_same_curve(lines, expected)
    assert lines[-1]["eval_loss"] == pytest.approx(loss_of(model.eval(), setup.rows(7, 100)).item(), rel=1e-5)


def predicted_scores(setup, model):
    output = setup.folder / f"{model.name}.csv"
    flags = ["--all_scores", "--bf16", "false", "--output_file", output]
    assert run_command(1, "predict", model, setup.folder / "validation.csv", *flags)[0] == [0]
    with output.open(encoding="utf-8-sig") as file:
        return torch.tensor([[float(row[f"score_{team}"]) for team in sorted(TEAMS)] for row in csv.DictReader(file)])


@pytest.mark.parametrize("name", NAMES)
def test_rank_0_matches_one_process_and_gives_a_plain_model(name, tmp_path):
    setup = Setup.of(tmp_path, name)
    setup.run("run", *PLAIN, "--split_rank", 0, "--split_layer", 1, "--packing", name != "roberta")
    assert_follows(setup, "run", model := base_of(setup))
    assert_same_weights(type(model).from_pretrained(tmp_path / "run").state_dict(), model.state_dict())


@pytest.mark.parametrize("method", ["pca", "svd"])
@pytest.mark.parametrize("name", NAMES)
def test_each_bottleneck_matches_plain_pytorch_and_predict_uses_it(name, method, tmp_path):
    setup, layer = Setup.of(tmp_path, name), 1 if name == "roberta" else 2
    flags = ["--gradient_checkpointing", name == "bert", "--packing", name != "roberta"]
    setup.run("run", *PLAIN, "--split_rank", 5, "--split_layer", layer, "--split_method", method, *flags)
    assert_follows(setup, "run", model := BottleneckClassifier(base_of(setup), method, layer, 5, setup.rows()))
    expected = classifiers.logits_alone(model, setup.rows(7, 100)).softmax(dim=1)
    torch.testing.assert_close(predicted_scores(setup, tmp_path / "run"), expected, atol=1e-5, rtol=0)
    # It would have loaded the rest, and predicted wrongly.
    with pytest.raises(OSError, match="no file named"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "run")


@pytest.mark.parametrize("rank", [0, 5])
def test_a_frozen_edge_trains_only_the_bottleneck_and_with_none_is_sent_no_gradient(rank, tmp_path):
    setup = Setup.of(tmp_path)
    setup.run("run", *PLAIN, "--split_rank", rank, "--split_layer", 2, "--freeze_edge")
    base = base_of(setup)
    for module in (base.bert.embeddings, *base.bert.encoder.layer[:2]):
        module.requires_grad_(False)
    assert_follows(setup, "run", BottleneckClassifier(base, "pca", 2, rank, setup.rows()) if rank else base)
    first = history(tmp_path / "run")[0]
    assert first["link_bytes"] == 4 * (first["tokens"] * (2 * rank or 32) + 2 * 4 * 3)


def test_regression_on_pairs_with_a_test_file_matches_the_classify_job(tmp_path):
    setup = Setup.of(tmp_path)
    flags = [*PLAIN, "--text_columns", "text", "--problem_type", "regression", "--test_file", tmp_path / "train.csv"]
    for name in ("train.csv", "validation.csv"):
        header, *rows = tickets(10)
        write_csv(tmp_path / name, [header, *([n, text, text[::-1], n / 7] for n, text, _, _ in rows)])
    setup.run("run", *flags, "--split_rank", 0)
    assert run_command(1, "classify", *setup.job, *flags, "--output_dir", tmp_path / "one")[0] == [0]
    assert_same_curve(history(tmp_path / "run"), history(tmp_path / "one"))
    split, unsplit = (json.loads((tmp_path / name / "all_results.json").read_text()) for name in ("run", "one"))
    assert split["test_mse"] == pytest.approx(unsplit["test_mse"], rel=1e-5)


def test_lora_at_rank_0_matches_the_classify_job(tmp_path):
    setup, flags = Setup.of(tmp_path), [*PLAIN, "--use_peft", "--lora_r", 2, "--added_tokens", "box"]
    setup.run("run", *flags, "--split_rank", 0, "--split_layer", 1)
    assert run_command(1, "classify", *setup.job, *flags, "--output_dir", tmp_path / "one")[0] == [0]
    assert_same_curve(history(tmp_path / "run"), history(tmp_path / "one"))
    assert_same_weights(saved_weights(tmp_path / "run"), saved_weights(tmp_path / "one"))


@pytest.mark.parametrize("flags", [["--use_peft", "--split_method", "svd"], []], ids=["lora", "whole"])
def test_with_dropout_the_saved_model_and_its_export_score_what_the_run_did(flags, tmp_path):
    """The run's own evaluation would differ if dropout had stayed on, on either side."""
    setup = Setup.of(tmp_path, **DROPOUT)
    setup.run("run", "--learning_rate", 0.01, "--max_shard_megabytes", 0.02, *flags)
    assert run_command(1, "export", tmp_path / "run", "--merge", "--output_dir", tmp_path / "exported")[0] == [0]
    for name in ("run", "exported"):
        model = engines.Pretrained(tmp_path / name, auto_class=AutoModelForSequenceClassification)
        metrics = engines.evaluate(model, setup.rows(7, 100), engines.Settings(bf16=False))
        assert metrics["eval_loss"] == pytest.approx(history(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
    with pytest.raises(AssertionError, match="holds no weights"):
        weights(tmp_path / "exported")
