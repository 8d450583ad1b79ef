"""Adapters that the first release trained keep their targets and their quantisation. The files are frozen."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

import engines
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from tests.support import plain_peft
from tests.support.adapter_jobs import read_json
from tests.support.layouts import train_on
from tests.support.reference import assert_same_curve

FROZEN = Path(__file__).parent / "first-release-adapters"
RECIPE = read_json(FROZEN / "recipe.json")
IDS = {"gemma3n": "an idle adapter", "gemma3": "adapters in a tower", "qwen3_moe": "QLoRA with unquantised experts"}


def resumed(name, checkpoint, folder, targets=(), config=None, **options):
    run = RECIPE["runs"][name]
    lora = Lora(r=2, lora_alpha=4, target_modules=targets)
    source = Adapted(engines.Pretrained(FROZEN / name / "base", config=config), lora, run["bits"], **options)
    settings = RECIPE["settings"] | {"output_dir": folder, "resume_from_checkpoint": checkpoint}
    return train_on("ddp", source, RECIPE["rows"], **settings).history


@pytest.mark.parametrize("name", IDS, ids=IDS.values())
def test_a_checkpoint_resumes_to_the_curve_of_its_release_and_so_do_those_after_it(name, tmp_path):
    checkpoint, expected = FROZEN / name / "checkpoint-1", RECIPE["runs"][name]["history"]
    assert_same_curve(resumed(name, checkpoint, tmp_path / "run"), expected[1:])
    assert_same_curve(resumed(name, tmp_path / "run/checkpoint-2", tmp_path / "again"), expected[1:])
    assert plain_peft.saved_weights(tmp_path / "again").keys() == plain_peft.saved_weights(checkpoint).keys()


def test_a_4_bit_format_that_its_release_ignored_changes_nothing(tmp_path):
    checkpoint, expected = FROZEN / "qwen3_moe/checkpoint-1", RECIPE["runs"]["qwen3_moe"]["history"]
    for folder in (tmp_path / "run", tmp_path / "again"):
        assert_same_curve(resumed("qwen3_moe", checkpoint, folder, four_bit={"double_quant": False}), expected[1:])
        checkpoint = folder / "checkpoint-2"


def test_damaged_records_of_the_targets_are_passed_over_for_an_older_checkpoint(tmp_path):
    resumed("gemma3n", FROZEN / "gemma3n/checkpoint-1", tmp_path)
    expected = read_json(tmp_path / "adapter_config.json")
    for folder in (tmp_path, tmp_path / "checkpoint-3"):
        (folder / "adapter_config.json").write_text("{")
    assert_same_curve(resumed("gemma3n", "auto", tmp_path), RECIPE["runs"]["gemma3n"]["history"][1:])
    assert read_json(tmp_path / "adapter_config.json")["target_modules"] == expected["target_modules"]


def test_other_targets_are_still_refused(tmp_path):
    with pytest.raises(engines.UsageError, match="trainable parameter count was"):
        resumed("gemma3", FROZEN / "gemma3/checkpoint-1", tmp_path, targets=("q_proj", "v_proj"))


def test_another_rope_than_the_base_models_is_refused(tmp_path):
    config = AutoConfig.from_pretrained(FROZEN / "gemma3/base")
    config.text_config.rope_parameters["full_attention"]["rope_theta"] = 2e6
    with pytest.raises(engines.UsageError, match="RoPE was"):
        resumed("gemma3", FROZEN / "gemma3/checkpoint-1", tmp_path, config=config)


@pytest.mark.parametrize("name", IDS, ids=IDS.values())
def test_an_adapter_scores_what_it_did_in_its_release(name, tmp_path):
    adapter = shutil.copytree(
        FROZEN / name / "checkpoint-1", tmp_path / "adapter", ignore=shutil.ignore_patterns("checkpoint.json")
    )
    config = read_json(adapter / "adapter_config.json") | {"base_model_name_or_path": str(FROZEN / name / "base")}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    settings = engines.Settings(bf16=False, packing=False, fused_loss=False)
    metrics = engines.evaluate(engines.Pretrained(adapter), RECIPE["rows"], settings)
    assert metrics["eval_loss"] == pytest.approx(RECIPE["runs"][name]["eval_loss"], rel=1e-5)
