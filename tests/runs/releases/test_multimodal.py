"""Runs of the first release keep the class and the trainable parameters that they had. The files are frozen."""

import shutil
from pathlib import Path

import pytest
import transformers

import engines
from engines.data.sampler import Permutation
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from tests.support.adapter_jobs import read_json
from tests.support.layouts import train_on
from tests.support.reference import assert_same_curve, plain_training, sgd
from tests.support.runs import AUTO, weights

FROZEN = Path(__file__).parent / "first-release-multimodal"
RECIPE = read_json(FROZEN / "recipe.json")


def resume(name, folder, **settings):
    source = engines.Pretrained(FROZEN / name.removesuffix("-lora") / "base")
    source = Adapted(source, Lora(r=2, lora_alpha=4)) if name.endswith("-lora") else source
    return train_on("ddp", source, RECIPE["rows"], **RECIPE["settings"] | {"output_dir": folder} | settings)


def second_gradient_norm(name, class_name):
    """Plain PyTorch's, on this machine. The tiny Gemma's differs by 1.1e-5 between makes of CPU."""
    model = getattr(transformers, class_name).from_pretrained(FROZEN / name / "checkpoint-1")
    order = Permutation(len(RECIPE["rows"]), engines.Settings().seed, epoch=0)
    rows = [RECIPE["rows"][order[place]] for place in (2, 3)]
    return plain_training(model, rows, batch_size=2, epochs=1, make_optimizer=sgd(0))[0]["grad_norm"]


@pytest.mark.parametrize(
    ("name", "class_name"), [("qwen3_5", "Qwen3_5ForCausalLM"), ("gemma3", "Gemma3ForConditionalGeneration")]
)
def test_a_checkpoint_resumes_as_its_class_and_so_do_those_after_it(name, class_name, tmp_path):
    run, expected = tmp_path / "run", list(RECIPE["history"][name])
    expected[1] = expected[1] | {"grad_norm": second_gradient_norm(name, class_name)}
    shutil.copytree(FROZEN / name / "checkpoint-1", run / "checkpoint-1")
    assert_same_curve(resume(name, run, **AUTO).history, expected[1:])
    again = resume(name, tmp_path / "again", resume_from_checkpoint=run / "checkpoint-2")
    assert_same_curve(again.history, expected[1:])
    assert weights(tmp_path / "again").keys() == weights(FROZEN / name / "checkpoint-1").keys()
    has_finished = resume(name, run, **AUTO)
    assert type(has_finished.model).__name__ == type(again.model).__name__ == class_name


def test_an_adapter_on_the_text_only_class_resumes_and_loads_on_that_class(tmp_path):
    result = resume("qwen3_5-lora", tmp_path, resume_from_checkpoint=FROZEN / "qwen3_5-lora/checkpoint-1")
    assert_same_curve(result.history, RECIPE["history"]["qwen3_5-lora"][1:])
    settings = engines.Settings(bf16=False, packing=False, fused_loss=False)
    loss = engines.evaluate(engines.Pretrained(tmp_path), RECIPE["rows"], settings)["eval_loss"]
    assert loss == pytest.approx(RECIPE["eval_loss"]["qwen3_5-lora"], rel=1e-5)
