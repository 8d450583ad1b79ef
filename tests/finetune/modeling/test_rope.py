"""What the RoPE flags make of a model's config."""

import pytest
import torch
import transformers

from engines import UsageError
from engines.models.rope_config import extension_of, global_rope, position_limit, restore_extension
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.reward import setup as reward
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope import length_limit, load_extended_config
from finetune.modeling.rope_options import RopeOptions
from tests.support import stock_configs

ORIGINAL = "original_max_position_embeddings"
LLAMA_3_1 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 1000}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}


def extended(folder, config, max_length=4000, **flags):
    config.save_pretrained(folder)
    return load_extended_config(ModelOptions(model_name_or_path=folder), RopeOptions(**flags), max_length)


def config_of(model_type="llama", rope=None, **keywords):
    keywords |= {"rope_parameters": rope | {"rope_theta": 1e4}} if rope else {}
    return transformers.AutoConfig.for_model(model_type, max_position_embeddings=1000, **keywords)


@pytest.mark.parametrize(
    ("model_type", "own", "flags", "expected", "positions"),
    [
        ("llama", None, {"rope_scaling": "linear"}, {"rope_type": "linear", "factor": 4}, 4000),
        ("llama", None, {"rope_scaling": "dynamic"}, {"rope_type": "dynamic", "factor": 4}, 4000),
        ("llama", None, {"rope_scaling": "llama3"}, LLAMA_3_1 | {"factor": 4, ORIGINAL: 1000}, 4000),
        ("llama", None, {"rope_scaling": '{"type": "yarn", "factor": 8}'}, YARN | {"factor": 8}, 8000),
        ("llama", None, {"rope_theta": 5e5}, {"rope_type": "default", "rope_theta": 5e5}, 4000),
        ("llama", None, {"rope_scaling": "yarn", "max_length": 900}, {"rope_type": "default"}, 1000),
        ("llama", LLAMA_3_1, {"rope_scaling": "llama3"}, LLAMA_3_1 | {"factor": 32}, 4000),
        # Qwen's instructions add YaRN to the config and leave its positions as they were.
        ("llama", YARN, {"rope_scaling": "yarn"}, YARN, 4000),
        ("gpt_neox", None, {"rope_scaling": "yarn"}, YARN | {"partial_rotary_factor": 0.25}, 4000),
    ],
)
def test_the_flags_set_the_parameters_and_change_nothing_a_second_time(
    model_type, own, flags, expected, positions, tmp_path
):
    config = extended(tmp_path, config_of(model_type, own), **flags)
    assert (global_rope(config), position_limit(config)) == ({"rope_theta": 1e4} | expected, positions)
    again = extended(tmp_path, config, **flags)
    assert (global_rope(again), position_limit(again)) == (global_rope(config), positions)


def test_only_the_global_layers_of_a_multimodal_models_text_config_are_scaled(tmp_path):
    own = transformers.Gemma3Config(text_config={"max_position_embeddings": 1000})
    text = extended(tmp_path, own, rope_scaling="linear", rope_theta=2e6).text_config
    assert text.max_position_embeddings == 4000
    assert text.rope_parameters == {
        "full_attention": {"rope_type": "linear", "factor": 4, "rope_theta": 2e6},
        "sliding_attention": own.text_config.rope_parameters["sliding_attention"],
    }


@pytest.mark.parametrize(
    ("config", "scaling", "message"),
    [
        ({"model_type": "gpt2"}, "linear", "a gpt2 model has no RoPE"),
        ({"model_type": "falcon", "alibi": True}, "linear", "a falcon model has no RoPE"),
        ({"model_type": "phi3"}, "yarn", "transformers would not load it"),
        ({"model_type": "phi3", "rope": LONGROPE}, '{"type": "yarn", "factor": 4}', "its yarn RoPE as longrope"),
        ({"rope": LLAMA_3_1}, "yarn", "Pass --rope_scaling llama3"),
        ({}, '{"type": "linear", "factor": 2}', "gives it 2,000 positions"),
        ({}, "ntk", "must be one of linear, dynamic, yarn, llama3"),
        ({}, '{"factor": 2}', 'needs one "rope_type"'),
        ({}, '{"type": "linear", "beta_fast": 2}', "linear has no 'beta_fast'"),
        ({}, '{"type": "yarn", "factor": NaN}', "factor must be a number of at least 1"),
    ],
)
def test_what_cannot_work_is_refused(config, scaling, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        extended(tmp_path, config_of(**config), rope_scaling=scaling)


def test_a_recipe_may_give_a_mapping(tmp_path):
    (tmp_path / "run.yaml").write_text(f"rope_scaling:\n  type: yarn\n  factor: 4.0\n  {ORIGINAL}: 1000\n")
    assert ClmJob.parse(["--config", str(tmp_path / "run.yaml")], "finetune clm").rope.parameters() == YARN


@pytest.mark.parametrize(("max_length", "limit"), [(None, 1000), (2000, 4000)])
def test_only_a_given_length_goes_past_where_dynamic_scaling_starts(max_length, limit):
    config = config_of("llama", {"rope_type": "dynamic", "factor": 4.0})
    assert length_limit(config, max_length) == reward.length_limit(config, None, max_length) == limit


@pytest.mark.parametrize(("model_type", "rope_type"), [("mixtral", "yarn"), ("ministral3", "linear")])
def test_a_model_that_needs_more_of_its_config_runs_as_an_adapter_restores_it(model_type, rope_type, tmp_path):
    stored = stock_configs.config_of(model_type, **{"head_dim": None} if model_type == "mixtral" else {})
    config = extended(tmp_path, stored, rope_scaling=f'{{"type": "{rope_type}", "factor": 32}}')
    restore_extension(stored, extension_of(config, stored))
    model = transformers.AutoModelForCausalLM.from_config(stored)
    assert model.model.rotary_emb.rope_type == rope_type
    assert model(torch.arange(9)[None]).logits.isfinite().all()
