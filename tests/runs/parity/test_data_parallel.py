"""The layout never changes the result: every one of them matches a plain PyTorch loop."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import engines
from tests.support import tiny
from tests.support.layouts import LAYOUTS, train_on
from tests.support.parity import LR, ONE_EPOCH, PACKED, PADDED, PLAIN, trained
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd, token_losses


def check(ranks, layout, folder, name="llama", count=10, make_optimizer=None, **settings):
    outcomes = on_ranks(ranks, trained, layout, name, count, folder, settings)
    model = tiny.causal_lm(name)
    expected = plain_training(
        model,
        tiny.rows(count),
        batch_size=4,
        epochs=(PLAIN | settings)["num_train_epochs"],
        make_optimizer=make_optimizer or sgd(LR),
        max_norm=settings.get("max_grad_norm", 0),
    )
    for history, weights in outcomes:
        assert_same_curve(history, expected)
        assert_same_weights(weights, model.state_dict())
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())
    return expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("ranks", "path", "max_norm"),
    [(1, PACKED, 0), (1, PADDED, 0.3), (2, PACKED, 0.3), (2, PADDED, 0)],
    ids=["1-packed-unclipped", "1-padded-clipped", "2-packed-clipped", "2-padded-unclipped"],
)
def test_every_layout_matches_plain_pytorch(ranks, layout, path, max_norm, tmp_path):
    """Ten rows at four a step end each epoch on a short step. The embeddings are tied in the clipped cases."""
    expected = check(ranks, layout, tmp_path, "llama_tied" if max_norm else "llama", max_grad_norm=max_norm, **path)
    assert min(line["grad_norm"] for line in expected) > max_norm


@pytest.mark.parametrize("name", ["qwen", "gpt2", "gpt_neox", "gemma", "mixtral"])
@pytest.mark.parametrize(("layout", "path"), [("ddp", PADDED), ("zero2", PACKED), ("zero3", PACKED)])
def test_every_architecture_matches_plain_pytorch(name, layout, path, tmp_path):
    check(2, layout, tmp_path, name, **path, **ONE_EPOCH)


@pytest.mark.parametrize(
    ("layout", "count"),
    [("ddp", 1), ("ddp", 7), ("zero1", 1), ("zero1", 3), ("zero2", 1), ("zero2", 7), ("zero3", 1), ("zero3", 3)],
)
def test_sets_too_small_to_split_evenly_match_plain_pytorch(count, layout, tmp_path):
    check(2, layout, tmp_path, count=count)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 1, "round_robin_gradients": True, "reduce_scatter": False},
        {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True, "contiguous_gradients": False},
        {"stage": 3, "stage3_param_persistence_threshold": 100, "stage3_module_granularity_threshold": 10**4},
    ],
    ids=lambda zero: f"zero{zero['stage']}",
)
def test_options_that_move_tensors_about_inside_deepspeed_change_nothing(zero, bf16, tmp_path):
    settings = {"deepspeed": {"zero_optimization": zero | {"reduce_bucket_size": 5000}}, "bf16": bf16} | ONE_EPOCH
    (history, weights), _ = on_ranks(2, trained, "zero2", "gpt2", 10, tmp_path, settings)
    model = tiny.causal_lm("gpt2")
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=1, make_optimizer=sgd(LR))
    assert_same_curve(history, expected, 0.02 if bf16 else 1e-5)
    assert_same_weights(weights, model.state_dict(), 0.005 if bf16 else 1e-5)


def test_three_ranks_match_plain_pytorch(tmp_path):
    check(3, "zero3", tmp_path, "llama_tied")


@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3"])
def test_activation_checkpointing_matches_plain_pytorch(layout, tmp_path):
    check(2, layout, tmp_path, gradient_checkpointing=True, **PACKED, **ONE_EPOCH)


@pytest.mark.parametrize("layout", ["ddp", "zero1", "zero2_offload", "zero3"])
def test_adamw_spares_biases_and_norms_from_weight_decay(layout, tmp_path):
    def adamw(model):
        matrices = [p for name, p in model.named_parameters() if "bias" not in name and ".ln_" not in name]
        others = [p for name, p in model.named_parameters() if "bias" in name or ".ln_" in name]
        groups = [{"params": matrices, "weight_decay": 2.0}, {"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.9), eps=1e-6)

    settings = {"learning_rate": 1e-3, "weight_decay": 2.0, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6}
    check(2, layout, tmp_path, "gpt2", make_optimizer=adamw, optim="adamw", **settings, **ONE_EPOCH)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "zero0"])
def test_bf16_follows_fp32_and_keeps_fp32_master_weights(layout, tmp_path):
    """At this learning rate nearly every update is too small for bf16, so only master weights can add them up."""
    settings = {"bf16": True, "learning_rate": 1e-4} | ONE_EPOCH
    (history, weights), _ = on_ranks(2, trained, layout, "llama_tied", 10, tmp_path, settings)
    start, model = tiny.causal_lm("llama_tied").state_dict(), tiny.causal_lm("llama_tied")
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=1, make_optimizer=sgd(1e-4))
    assert_same_curve(history, expected, tolerance=0.02)
    moved, should = (torch.cat([(end[k] - start[k]).flatten() for k in start]) for end in (weights, model.state_dict()))
    assert (moved - should).norm() < 0.02 * should.norm()


def scores(layout, folder):
    model = engines.Pretrained(folder / "base")
    extras = {"eval_data": tiny.rows(7, seed=1)}
    result = train_on(layout, model, tiny.rows(4), extras, output_dir=folder / "run", **PLAIN)
    alone = engines.evaluate(engines.Pretrained(folder / "run"), tiny.rows(7, seed=1), engines.Settings(bf16=False))
    sharded = engines.Settings(bf16=False, deepspeed="zero3")
    return result.metrics, alone, engines.evaluate(result.model, tiny.rows(7, seed=1), sharded)


@pytest.mark.parametrize(("ranks", "layout"), [(1, "ddp"), (2, "ddp"), (2, "zero3")])
def test_validation_counts_each_example_once(ranks, layout, tmp_path):
    tiny.save_causal_lm(tmp_path / "base")
    outcomes = on_ranks(ranks, scores, layout, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    loss = torch.cat([token_losses(model, row) for row in tiny.rows(7, seed=1)]).mean()
    for metrics in (metrics for outcome in outcomes for metrics in outcome):
        assert metrics["eval_samples"] == 7
        assert metrics["eval_loss"] == pytest.approx(loss.item(), rel=1e-6)
        assert metrics["eval_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
