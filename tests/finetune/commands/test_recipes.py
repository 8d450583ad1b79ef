"""The memory that a recipe states is what `finetune plan` gives it, for a config with the real model's sizes.

tests/runs/manual runs each recipe with a tiny model.
"""

import re
import shlex

import pytest
import transformers
import yaml

from finetune.commands.plan import output
from finetune.commands.plan.command import planner_for
from tests.support.clm_job import ROOT
from tests.support.manual import RECIPES, name_of

_STATED = re.compile(r"It needs ([\d.]+) GB on each GPU, as estimated by\n# `finetune plan (.*?)`")
PLANNED = [path for path in RECIPES if _STATED.search(path.read_text())]
INDEX = ROOT / "recipes/README.md"


def _sizes(vocabulary, hidden, intermediate, layers, heads, positions):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8}
    return sizes | {"max_position_embeddings": positions}


_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_GEMMA = _sizes(262208, 3840, 15360, 48, 16, 131072) | {"head_dim": 256, "sliding_window": 1024}
# The models cannot be downloaded in a test. Their published parameter counts show that the sizes are right.
MODELS = {
    "Qwen/Qwen3-4B": (
        "qwen3",
        _sizes(151936, 2560, 9728, 36, 32, 40960) | {"tie_word_embeddings": True},
        4_022_468_096,
    ),
    "Qwen/Qwen3-8B": ("qwen3", _sizes(151936, 4096, 12288, 36, 32, 40960), 8_190_735_360),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", _sizes(128256, 4096, 14336, 32, 32, 131072), 8_030_261_248),
    "google/gemma-3-12b-it": ("gemma3", {"text_config": _GEMMA, "vision_config": _SIGLIP}, 12_187_325_040),
    "HuggingFaceTB/SmolLM3-3B": ("smollm3", {"max_position_embeddings": 65536}, 3_075_098_624),
    # With a head of two classes.
    "answerdotai/ModernBERT-base": ("modernbert", {}, 149_606_402),
}


# Each plan takes seconds, so `make test` makes one. A change to the planner's arithmetic is likely to show in any.
@pytest.mark.parametrize(
    "recipe",
    [pytest.param(path, marks=() if path.stem == "dpo-llama3.1-8b" else pytest.mark.recipes) for path in PLANNED],
    ids=name_of,
)
def test_a_recipe_fits_in_the_memory_that_it_states(recipe, tmp_path, monkeypatch):
    gigabytes, flags = _STATED.search(recipe.read_text()).groups()
    model_type, sizes, parameters = MODELS[yaml.safe_load(recipe.read_text())["model_name_or_path"]]
    transformers.AutoConfig.for_model(model_type, **sizes).save_pretrained(tmp_path)
    monkeypatch.chdir(ROOT)
    planner, _ = planner_for([*shlex.split(flags), "--model_name_or_path", str(tmp_path)])
    candidate = planner.as_given()
    record = output.candidate_record(candidate, planner.hardware)
    assert sum(each.numel() for each in planner._meta_model.model.parameters()) == parameters
    assert record["fits"]
    assert f"{record['peak'] / 1e9:.1f}" == gigabytes


def test_the_index_lists_every_recipe_with_its_memory():
    assert sorted(re.findall(r"\]\(([^)]+\.yaml)\)", INDEX.read_text())) == [path.name for path in RECIPES]
    assert len(PLANNED) >= len(MODELS)
    for recipe in PLANNED:
        (row,) = (line for line in INDEX.read_text().splitlines() if f"({recipe.name})" in line)
        assert f"| {_STATED.search(recipe.read_text())[1]} GB |" in row
