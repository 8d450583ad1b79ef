"""All that a release has stored still opens. The files are frozen: a change that needs them changed breaks users'."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification

import engines
from tests.support import frozen_runs
from tests.support.layouts import train_on
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import AUTO, history, weights
from tests.support.sides import Setup

FROZEN = Path(__file__).parent


def resume(version, layout, changes, folder, config=None):
    run_config = json.loads((FROZEN / "version-1/recipe.json").read_text())
    settings = run_config["settings"] | changes | AUTO | {"output_dir": folder}
    model = engines.Pretrained(FROZEN / version / "base", config=config)
    train_on(layout, model, run_config["rows"], {"eval_data": run_config["eval_rows"]}, **settings)


@pytest.mark.parametrize(
    ("version", "ranks", "layout", "changes"),
    [
        ("version-1", 1, "ddp", {}),
        ("version-1", 2, "zero2", {}),
        # This one was saved under tensor parallelism, so it has slices of columns.
        ("version-2", 1, "ddp", {}),
        ("version-2", 2, "ddp", {"tensor_parallel_size": 2}),
    ],
)
def test_a_checkpoint_resumes_to_the_result_that_its_release_reached(version, ranks, layout, changes, tmp_path):
    folder = shutil.copytree(FROZEN / version / "stopped", tmp_path / "run")
    on_ranks(ranks, resume, version, layout, changes, folder)
    assert not (folder / "set-aside").exists()
    assert_same_curve(history(folder), history(FROZEN / version / "finished"))
    assert_same_weights(weights(folder), weights(FROZEN / version / "finished"))


def resume_each(runs, layout, folder):
    for version, name in runs:
        frozen_runs.train(name, layout, folder / version / name, AUTO)


def test_mixtures_streams_and_preference_runs_resume_to_the_results_that_their_releases_reached(tmp_path):
    """The plain run was saved under ZeRO-3 on three ranks, and the preference runs under ZeRO-2 on two."""
    runs = [("version-2", "dpo"), *(("version-3", name) for name in ("plain", "mixture", "stream", "dpo"))]
    for version, name in runs:
        shutil.copytree(FROZEN / version / name / "stopped", tmp_path / version / name)
    on_ranks(2, resume_each, runs, "ddp", tmp_path)
    for version, name in runs:
        folder, finished = tmp_path / version / name, FROZEN / version / name / "finished"
        assert '"event": "resume"' in (folder / "events.jsonl").read_text()
        assert_same_curve(history(folder), history(finished))
        assert_same_weights(weights(folder), weights(finished))


def test_another_rope_is_refused_although_the_release_recorded_none(tmp_path):
    folder = shutil.copytree(FROZEN / "version-2/stopped", tmp_path / "run")
    config = AutoConfig.from_pretrained(FROZEN / "version-2/base")
    config.rope_parameters["rope_theta"] = 2e4
    with pytest.raises(engines.UsageError, match=r"RoPE was .*10000\.0.* and is now .*20000\.0"):
        resume("version-2", "ddp", {}, folder, config)


@pytest.fixture
def split(tmp_path):
    return Setup(shutil.copytree(FROZEN / "version-2/split", tmp_path / "split"))


def test_the_halves_of_a_split_run_resume_to_the_result_that_their_release_reached(split):
    flags = ["--max_steps", 6, "--learning_rate", 0.01, "--adam_epsilon", 1e-4, "--resume_from_checkpoint", "auto"]
    output, _ = split.run("run", *flags, "--split_layer", 2, "--split_rank", 4, "--split_method", "svd")
    assert "checkpoint-3, step 3" in output
    folders = split.folder / "run", split.folder / "finished"
    assert_same_curve(*map(history, folders))
    assert_same_weights(*(load_file(folder / "cut_model.safetensors") for folder in folders))


@pytest.mark.parametrize("name", ["finished", "adapter"], ids=["svd", "pca under lora"])
def test_a_model_with_a_bottleneck_scores_what_it_did_in_its_release(name, split):
    path = split.folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(split.folder / "base")}))
    model = engines.Pretrained(split.folder / name, auto_class=AutoModelForSequenceClassification)
    metrics = engines.evaluate(model, split.rows(7, 100), engines.Settings(bf16=False))
    assert metrics["eval_loss"] == pytest.approx(history(split.folder / name)[-1]["eval_loss"], rel=1e-5)
