"""Models with no entry of ours are partitioned by their own plans, or refused with the cause."""

import pytest
import torch
import transformers

import engines
from engines.backends.pipeline.strategy import checked_structure
from engines.backends.tensor_parallel.strategy import checked_tensor_plan
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from tests.support import tiny
from tests.support.model_parallel import PIPELINE, TENSOR, Case, assert_match_plain_pytorch
from tests.support.ranks import on_ranks

SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = WINDOW | {"global_head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY}
DENSE = {
    "gemma": {"num_key_value_heads": 1},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 0},
    "phi": {},
    "phi3": {},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layers": [1, 0]},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 8}


def config_of(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **SIZES | DENSE.get(model_type, {}) | changes)


class Stock(Case):
    """`name` is a model type. The weights are large enough for each layer to matter."""

    def model(self):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config_of(self.name, **self.changes))
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        return model


class Multimodal(Stock):
    def model(self):
        torch.manual_seed(0)
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=config_of(self.name).to_dict(), vision_config=vision, mm_tokens_per_image=4
        )
        return transformers.Gemma3ForConditionalGeneration(config)


def test_a_model_that_is_partitioned_by_its_own_plan_matches_plain_pytorch(tmp_path):
    """One model for each thing that a plan can ask for. The sweep in benchmarks/models trains every class."""
    tensor, pipeline = (layout | {"num_train_epochs": 1, "max_grad_norm": 0.1} for layout in (TENSOR, PIPELINE))
    single_head = SHARED_KEYS | PER_LAYER_INPUTS | {"num_key_value_heads": 1}
    cases = [
        Stock("gemma4_text", tensor | {"gradient_checkpointing": True}, single_head),
        Stock("phi3", tensor),
        Stock("olmo2", tensor),
        Stock("granite_swa", tensor, WINDOW),
        Multimodal("gemma3_text", tensor),
        Multimodal("gemma3_text", pipeline),
        Stock("granite", pipeline),
        Stock("mixtral", pipeline, EXPERTS),
        Stock("opt", pipeline, {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0}),
    ]
    assert_match_plain_pytorch(2, cases, tmp_path)


class HeldNorms(engines.Callback):
    def on_step(self, record, model):
        self.norms = {name: p.detach().clone() for name, p in model.named_parameters() if "norm" in name}


def norms_where_shards_could_drift_apart(folder):
    settings = TENSOR | {"num_train_epochs": 1}
    # StarCoder2 drops values after the all-reduce, but still within the block.
    dropping = Stock("starcoder2", settings, {"residual_dropout": 0.3, "attention_dropout": 0.3})
    dropping.train(folder / "dropout", callbacks=[after_dropout := HeldNorms()])

    # Every shard repeats OLMo 2's attention, whose backward pass on a GPU sums in no fixed order.
    repeating = Stock("olmo2", settings)
    model, error = repeating.model(), 1 + 1e-3 * torch.distributed.get_rank()
    model.model.layers[0].self_attn.q_norm.register_full_backward_pre_hook(lambda _, grads: (grads[0] * error,))
    repeating.train(folder / "rounding", model, callbacks=[after_rounding := HeldNorms()])
    return after_dropout.norms, after_rounding.norms


def test_unsharded_weights_stay_equal_on_all_shards(tmp_path):
    torch.testing.assert_close(*on_ranks(2, norms_where_shards_could_drift_apart, tmp_path), atol=0, rtol=0)


def check(config, *, shards=1, stages=1):
    """As a run does, with no weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    mesh = Mesh(World(torch.device("cpu"), size=shards * stages), shards, stages)
    run_config = RunConfig(engines.Settings(), None, torch.float32, mesh)
    return checked_structure(model, run_config) if stages > 1 else checked_tensor_plan(model, run_config)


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
        check(config_of(model_type, **changes), stages=2)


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
        check(config, shards=2)


@pytest.mark.parametrize("model_type", DENSE)
def test_a_dense_model_of_real_width_needs_no_entry_of_ours(model_type):
    config = config_of(model_type, **FULL_SIZE | {"vocab_size": 1000} | DENSE[model_type])
    plan = check(config, shards=4)
    sharded = {id(parameter) for parameter, _ in plan.sharded_parameters()}
    unsharded = {name for name, p in plan.root.layers.named_parameters() if p.ndim == 2 and id(p) not in sharded}
    single_head = {f"{layer}.self_attn.{name}_proj.weight" for layer in (0, 1) for name in "kv"}
    assert unsharded == (single_head if config.model_type == "gemma" else set())
    structure = check(config, stages=2)
    assert structure.layers == list(structure.model.model.layers)


def test_a_pipeline_takes_a_large_router_that_returns_its_scores_too():
    config = config_of("llama4_text", **FULL_SIZE, num_local_experts=32, intermediate_size_mlp=48)
    assert len(check(config, stages=2).layers) == 2


def test_gemma_3n_is_refused_since_its_published_plan_changes_its_activation_sparsity():
    sizes = WINDOW | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": tiny.VOCABULARY, **PER_LAYER_INPUTS}
    check(config_of("gemma3n_text", **sizes, activation_sparsity_pattern=[0.0, 0.0]), shards=2)
    with pytest.raises(engines.UsageError, match="copy of it changed the output"):
        check(config_of("gemma3n_text", **sizes, activation_sparsity_pattern=[0.95, 0.0]), shards=2)


def test_a_plan_that_runs_but_splits_a_fused_projection_wrongly_is_refused():
    config = config_of("phi3", **FULL_SIZE)
    check(config, shards=4)
    config.base_model_tp_plan = {"layers.*.mlp.gate_up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
    with pytest.raises(engines.UsageError, match="copy of it changed the output"):
        check(config, shards=4)
