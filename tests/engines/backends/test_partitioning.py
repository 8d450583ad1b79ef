"""Which models tensor and pipeline parallelism take, and how they partition them."""

import pytest
import torch
import transformers

import engines
from engines.backends.pipeline.strategy import balanced, checked_structure
from engines.backends.pipeline.trial import try_pipeline
from engines.backends.tensor_parallel.strategy import checked_tensor_plan
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.models.families import CannotPartition
from tests.support import tiny
from tests.support.stock_configs import DENSE, EXPERTS, PER_LAYER_INPUTS, SHARED_KEYS, WINDOW, config_of


def check(config, *, tp_size=1, pp_size=1):
    """As a run does, with no weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    mesh = Mesh(World(torch.device("cpu"), size=tp_size * pp_size), tp_size, pp_size)
    run_config = RunConfig(engines.Settings(), None, torch.float32, mesh)
    return checked_structure(model, run_config) if pp_size > 1 else checked_tensor_plan(model, run_config)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("gemma4_text", SHARED_KEYS, "its layers take `shared_kv_states`"),
        ("gemma4_text", PER_LAYER_INPUTS, "its layers take `per_layer_input`"),
        ("mixtral", EXPERTS | {"output_router_logits": True}, "sets output_router_logits"),
        ("llama", {"output_attentions": True}, "sets output_attentions"),
        ("opt", {"layerdrop": 0.1}, "sets layerdrop"),
    ],
)
def test_a_pipeline_is_refused_where_more_than_hidden_states_would_have_to_cross(model_type, changes, cause):
    with pytest.raises(engines.UsageError, match=cause):
        check(config_of(model_type, **changes), pp_size=2)


def test_a_pipeline_is_refused_for_a_model_that_pads_its_own_input():
    with torch.device("meta"):
        model = transformers.LongformerForSequenceClassification(transformers.LongformerConfig())
    with pytest.raises(CannotPartition, match="changes the length of its input"):
        try_pipeline(model)


FULL_SIZE = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
FULL_SIZE |= {"head_dim": 128}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"self_attn.q_norm": "replicate"}, "changed the gradient of model.layers.0.self_attn.q_norm.weight"),
        ({"mlp.up_proj": "colwise_gather_output"}, "a trial on a small copy of it failed"),
        ({"mlp.down_proj": "packed_rowwise"}, "the style 'packed_rowwise' for layers.0.mlp.down_proj"),
    ],
)
def test_a_wrong_plan_is_refused(changes, cause):
    config = config_of("qwen3", **FULL_SIZE)
    config.base_model_tp_plan = config.base_model_tp_plan | {f"layers.*.{k}": style for k, style in changes.items()}
    with pytest.raises(engines.UsageError, match=cause):
        check(config, tp_size=2)


@pytest.mark.parametrize("model_type", DENSE)
def test_a_dense_model_of_real_size_needs_no_entry_of_ours(model_type):
    config = config_of(model_type, **FULL_SIZE | {"vocab_size": 1000} | DENSE[model_type])
    plan = check(config, tp_size=4)
    linear = {member for member in plan.members if isinstance(member.module, torch.nn.Linear)}
    unsharded = {member.name for member in linear - plan.projections.keys() if member.name.startswith("layers.")}
    single_head = {f"layers.{layer}.self_attn.{name}_proj" for layer in (0, 1) for name in "kv"}
    assert unsharded == (single_head if config.model_type == "gemma" else set())
    structure = check(config, pp_size=2)
    assert structure.layers == list(structure.model.model.layers)


def test_a_pipeline_takes_a_large_router_that_returns_its_scores_too():
    config = config_of("llama4_text", **FULL_SIZE, num_local_experts=32, intermediate_size_mlp=48)
    assert len(check(config, pp_size=2).layers) == 2


def test_gemma_3n_is_refused_since_its_published_plan_changes_its_activation_sparsity():
    sizes = WINDOW | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": tiny.VOCABULARY, **PER_LAYER_INPUTS}
    check(config_of("gemma3n_text", **sizes, activation_sparsity_pattern=[0.0, 0.0]), tp_size=2)
    with pytest.raises(engines.UsageError, match="copy of it changed the output"):
        check(config_of("gemma3n_text", **sizes, activation_sparsity_pattern=[0.95, 0.0]), tp_size=2)


def test_a_plan_that_runs_but_splits_a_fused_projection_wrongly_is_refused():
    config = config_of("phi3", **FULL_SIZE)
    check(config, tp_size=4)
    config.base_model_tp_plan = {"layers.*.mlp.gate_up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
    with pytest.raises(engines.UsageError, match="copy of it changed the output"):
        check(config, tp_size=4)


@pytest.mark.parametrize(
    ("layers", "stages", "head", "expected"),
    [
        (12, 2, 0, [6, 6]),
        (12, 5, 0, [2, 2, 2, 3, 3]),
        (30, 2, 8, [19, 11]),
        (32, 4, 2.4, [8, 9, 9, 6]),
        (6, 3, 99, [2, 3, 1]),
    ],
)
def test_stages_are_balanced_by_cost(layers, stages, head, expected):
    assert balanced(layers, stages, head) == expected
