"""Models with no entry of ours are partitioned by their own plans."""

import torch
import transformers

import engines
from tests.support.model_parallel import PIPELINE, TENSOR, Case, assert_match_plain_pytorch
from tests.support.ranks import on_ranks
from tests.support.stock_configs import EXPERTS, PER_LAYER_INPUTS, SHARED_KEYS, WINDOW, config_of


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
