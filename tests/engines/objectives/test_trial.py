"""The start-up trial passes no model that a fast path changes, and it works at the sizes that people train."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

import engines
from engines.data.microbatches import MicroBatchLimits, assign_micro_batches
from engines.kernels.attention import packed, sdpa
from engines.kernels.probe import probe_model
from engines.objectives.rope import LengthDependentRope
from tests.support import encoder_decoders, tiny
from tests.support.parity import LR, PLAIN, prepared
from tests.support.reference import assert_same_curve, plain_training, sgd, token_losses

SIZES = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 256,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
LONGROPE = {
    "max_position_embeddings": 128,
    "original_max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
DYNAMIC = {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}


def build(model_type, auto_class=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | changes)))


def full_sized(model_type, auto_class=transformers.AutoModelForCausalLM, **changes):
    with torch.device("meta"):
        return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **changes))


def assert_trains_like_plain_pytorch(model, folder, **settings):
    expected = plain_training(copy.deepcopy(model), tiny.rows(5), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    settings = engines.Settings(**PLAIN, bf16=False, output_dir=folder, **settings)
    assert_same_curve(engines.train_clm(model, tiny.rows(5), settings).history, expected, 1e-4)


@pytest.mark.parametrize("packing", [True, False])
def test_a_long_example_does_not_switch_its_neighbours_rope(packing, tmp_path):
    assert_trains_like_plain_pytorch(build("phi3", **LONGROPE), tmp_path, packing=packing)


@pytest.mark.parametrize("packing", [True, False])
def test_dynamic_rope_gives_each_example_what_a_new_model_would(packing):
    model, rows = build("llama", **DYNAMIC), tiny.rows(7)
    expected = torch.cat([token_losses(copy.deepcopy(model), row) for row in rows]).mean()
    result = engines.evaluate(model, rows, engines.Settings(bf16=False, packing=packing))
    assert result["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("packing", [True, False])
def test_a_classifiers_long_example_does_not_switch_its_neighbours_rope(packing):
    model = build("phi3", transformers.AutoModelForSequenceClassification, **LONGROPE).eval()
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(tiny.rows(7))]
    logits = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits for row in rows])
    expected = nn.functional.cross_entropy(logits, torch.tensor([row["labels"] for row in rows]))
    result = engines.evaluate(model, rows, engines.Settings(bf16=False, packing=packing))
    assert result["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_length_at_which_rope_changes_is_found_exactly():
    assert LengthDependentRope(build("phi3", **LONGROPE)).limit == 24
    assert LengthDependentRope(build("llama", **DYNAMIC | {"max_position_embeddings": 131_072})).limit == 131_072
    assert LengthDependentRope(build("llama")).limit is None


@pytest.mark.parametrize("packed", [True, False])
def test_only_the_examples_past_the_limit_run_alone(packed):
    (plan,) = assign_micro_batches(
        [30, 5, 24, 25, 6], 1, MicroBatchLimits(1000, packed=packed, overhead_tokens=100), longest_shared=24
    )
    assert plan == [[0], [3], [2, 4, 1]]


def test_attention_sinks_are_packed(tmp_path):
    model = build("gpt_oss", head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=6)
    assert_trains_like_plain_pytorch(model, tmp_path, packing=True, fused_loss=True)


@pytest.mark.parametrize("window", [None, 40])
def test_attention_with_sinks_has_the_gradients_of_the_models_own(window):
    torch.manual_seed(0)
    lengths, rule = (600, 3, 3), packed.AttentionSpec(0.3, window=window)
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4).mul(3).requires_grad_()
    module = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
    expected = []
    for states in zip(*(tensor.split(lengths) for tensor in inputs), strict=True):
        visible = torch.ones(len(states[0]), len(states[0])).tril().triu(1 - (window or 600))
        by_head = (tensor.transpose(0, 1)[None] for tensor in states)
        expected.append(eager_attention_forward(module, *by_head, visible.log(), rule.scale)[0][0])
    outputs = sdpa.by_document(*inputs, lengths, rule, sinks), torch.cat(expected)
    ours, theirs = ((output, *torch.autograd.grad(output.square().sum(), [*inputs, sinks])) for output in outputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_sparse_attention_is_kept_past_its_threshold(tmp_path, caplog):
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    indexer = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 8}
    model = build("deepseek_v32", **ranks, **indexer, num_key_value_heads=4)
    assert_trains_like_plain_pytorch(model, tmp_path, fused_loss=True)
    assert "which packed attention does not take" in caplog.text


@pytest.mark.parametrize(("model_type", "scaling"), [("granite", 20), ("hyperclovax", 0.25)])
def test_the_fused_loss_scales_the_logits_as_the_model_does(model_type, scaling, tmp_path):
    assert_trains_like_plain_pytorch(build(model_type, logits_scaling=scaling), tmp_path, fused_loss=True)


def test_a_leak_is_found_however_small(caplog):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4}
    objective, collator = prepared(build("falcon_h1", **mamba, ssm_out_multiplier=1e-9, lm_head_multiplier=0.25))
    assert (collator.packed, objective.fuses_loss) == (False, True)
    assert "packed documents apart" in caplog.text


def test_a_model_that_padding_changes_runs_one_example_at_a_time(caplog):
    model = build("convbert", transformers.AutoModelForSequenceClassification, embedding_size=32).eval()
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(tiny.rows(7))]
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in rows]
    result = engines.evaluate(model, rows, engines.Settings(bf16=False))
    assert result["eval_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    assert "Each example runs in a micro-batch of its own" in caplog.text


@pytest.mark.parametrize("fused_loss", [True, False])
def test_a_model_whose_own_loss_does_not_shift_labels_still_predicts_the_next_token(fused_loss, tmp_path):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "dropout": 0.0}
    assert_trains_like_plain_pytorch(build("bart", **sizes), tmp_path, fused_loss=fused_loss)


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_a_t5_classifier_with_fused_layers_gets_plain_pytorchs_gradient(name, tmp_path):
    config = encoder_decoders.model(name, eos_token_id=1, num_labels=2).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    sources = (row["input_ids"] for row in encoder_decoders.rows(4))
    rows = [{"input_ids": [*ids, 1], "labels": number % 2} for number, ids in enumerate(sources)]
    plain = copy.deepcopy(model)
    loss = sum(plain(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in rows) / 4
    loss.backward()
    expected = {"loss": loss.item(), "grad_norm": nn.utils.clip_grad_norm_(plain.parameters(), torch.inf).item()}
    settings = engines.Settings(**PLAIN, bf16=False, fused_layers=True, max_steps=1, output_dir=tmp_path)
    assert_same_curve(engines.train(model, rows, settings).history, [expected])


GEMMA_4_31B = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GEMMA_4_26B = GEMMA_4_31B | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
GRANITE_4_H_TINY = {
    "hidden_size": 1536,
    "intermediate_size": 512,
    "num_hidden_layers": 40,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "logits_scaling": 6,
}


@pytest.mark.parametrize(
    ("model_type", "changes", "packs"),
    [
        ("gemma4_text", GEMMA_4_31B, True),
        ("gemma4_text", GEMMA_4_26B, True),
        ("gemma3n_text", {}, True),
        ("gpt_oss", {}, True),
        # Past thousands of tokens, it attends only to the keys that an indexer chooses.
        ("deepseek_v32", {}, False),
        # Without chunks, its attention's temperature still depends on the place in the row.
        ("llama4_text", {"attention_chunk_size": None, "layer_types": ["full_attention"] * 48}, False),
        ("qwen3_5_text", {}, False),
        ("granitemoehybrid", GRANITE_4_H_TINY, False),
        ("mamba2", {}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_full_sized_model_keeps_the_fused_loss_and_shares_micro_batches(model_type, changes, packs):
    objective, collator = prepared(full_sized(model_type, **changes))
    assert (collator.packed, objective.fuses_loss, collator.longest_shared) == (packs, True, None)


def test_a_multimodal_class_is_tried_on_text():
    # Its vision tower has a RoPE too, whose positions mean something else.
    model = full_sized("qwen3_vl", transformers.AutoModelForImageTextToText)
    _, collator = prepared(model, packing=True, fused_loss=True, fused_layers=True)
    assert (collator.packed, collator.longest_shared) == (True, None)


def test_sparse_attention_that_minds_right_padding_runs_one_example_at_a_time():
    """Kolibri's indexer assumes left padding, which matters only past 2,184 tokens."""
    _, collator = prepared(full_sized("kolibri1_1", hidden_size=64, num_experts=8, vocab_size=256))
    assert (collator.packed, collator.longest_shared) == (False, 0)


def test_weights_that_ignore_the_meta_device_are_random_in_the_probe_model():
    config = transformers.XLNetConfig(vocab_size=32, d_model=16, d_inner=16, n_head=2, n_layer=1)
    model = transformers.XLNetLMHeadModel(config)
    assert 0.25 <= probe_model(model).transformer.mask_emb.min() < 1
    with pytest.raises(engines.UsageError, match="is not causal"):
        prepared(model)


def test_the_probe_model_has_all_of_the_models_modules():
    model = full_sized("markuplm", transformers.AutoModelForSequenceClassification)
    assert dict(probe_model(model).named_modules()).keys() == dict(model.named_modules()).keys()


class NeedsTokenTypes(transformers.LlamaForCausalLM):
    """As Molmo 2 does."""

    def forward(self, input_ids, mm_token_type_ids=None, **keywords):
        if self.training and mm_token_type_ids is None:
            raise ValueError("`mm_token_type_ids` is required as a model input when training")
        assert mm_token_type_ids is None or torch.equal(mm_token_type_ids, torch.zeros_like(input_ids))
        return super().forward(input_ids, **keywords)


def test_a_model_that_needs_its_tokens_marked_as_text_gets_the_marks(tmp_path):
    plain, settings = build("llama"), engines.Settings(**PLAIN, bf16=False, output_dir=tmp_path)
    model = NeedsTokenTypes(plain.config)
    model.load_state_dict(plain.state_dict())
    expected = plain_training(plain, tiny.rows(5), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(engines.train_clm(model, tiny.rows(5), settings).history, expected, 1e-4)


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BlipForConditionalGeneration(transformers.BlipConfig(text_config=SIZES, vision_config=vision))
    with pytest.raises(engines.UsageError, match=r"cannot run on text alone.*pixel_values"):
        engines.train_clm(model, tiny.rows(5), engines.Settings(output_dir=tmp_path))


def test_a_models_own_check_of_its_inputs_is_a_refusal(tmp_path):
    model = build("reformer", is_decoder=True, attn_layers=["local"], axial_pos_embds_dim=[16, 16], feed_forward_size=8)
    with pytest.raises(engines.UsageError, match="rejects its inputs: If training"):
        engines.train_clm(model, tiny.rows(5), engines.Settings(output_dir=tmp_path))
