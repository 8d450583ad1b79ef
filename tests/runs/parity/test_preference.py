"""Every preference loss matches a plain PyTorch loop, on every layout and however its batches are laid out."""

from unittest import mock

import pytest
import torch

from engines.objectives.preference.options import PreferenceOptions
from engines.storage.reference_file import ReferenceFile
from tests.support import tiny
from tests.support.parity import LR, PADDED, PLAIN
from tests.support.preferences import examples_for, pairs, plain_loss, plain_preference_training, train_on
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

DPO = {"loss_type": ["sigmoid"]}
WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.2]}
ORPO = {"loss_type": ["orpo"]}
KTO = {"loss_type": ["kto"], "beta": 0.5, "desirable_weight": 0.8, "undesirable_weight": 1.5}


def trained(layout, name, options, has_other_reference, folder, settings):
    examples, validation = examples_for(options["loss_type"], 9), examples_for(options["loss_type"], 5, seed=1)
    options = options | {"eval_data": validation}
    if has_other_reference:
        options["ref_model"] = tiny.causal_lm(name, seed=1)
    result = train_on(layout, name, examples, options, output_dir=folder, **PLAIN | {"num_train_epochs": 1} | settings)
    return result.history, result.model.state_dict()


def check(ranks, layout, folder, options, name="llama", *, has_other_reference=False, **settings):
    """Nine examples at four a step end on a step of one, which leaves a second rank with none."""
    arguments = layout, name, options, has_other_reference, folder, settings
    outcomes = [trained(*arguments)] if ranks == 1 else on_ranks(ranks, trained, *arguments)
    model, reference = tiny.causal_lm(name).eval(), tiny.causal_lm(name, seed=int(has_other_reference)).eval()
    examples, validation = examples_for(options["loss_type"], 9), examples_for(options["loss_type"], 5, seed=1)
    expected = plain_preference_training(model, reference, examples, batch_size=4, lr=LR, **options)
    eval_loss = plain_loss(model, reference, validation, range(5), **options).item()
    for history, weights in outcomes:
        assert_same_curve(history, expected)
        assert_same_weights(weights, model.state_dict())
        assert history[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-5)
    return outcomes[0][0]


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": [name]} for name in ("sigmoid", "hinge", "sigmoid_norm", "apo_zero", "simpo", "orpo")),
        # Its loss is the square of a difference, which has few exact digits where the model comes close to the target.
        {"loss_type": ["ipo"], "beta": 0.5},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        WITH_SFT,
        KTO,
    ],
    ids=lambda options: "+".join(options["loss_type"]),
)
def test_every_loss_matches_plain_pytorch(options, tmp_path):
    needs_reference = PreferenceOptions(**options).needs_reference
    history = check(1, "ddp", tmp_path, options, "llama_tied", has_other_reference=needs_reference)
    assert options is not KTO or max(line.get("kl", 0) for line in history) > 0


@pytest.mark.parametrize(
    ("layout", "options", "has_other_reference", "settings"),
    [
        ("ddp", ORPO, False, {"max_tokens_per_microbatch": 1}),
        ("zero1", WITH_SFT, True, PADDED),
        ("zero2", DPO, False, {"gradient_checkpointing": True, "dataloader_num_workers": 1}),
        ("zero3", KTO, True, {}),
        ("zero3_offload", WITH_SFT, False, {}),
        ("zero2_offload", KTO, False, PADDED),
        ("zero1", KTO, True, {"tensor_parallel_size": 2}),
        ("ddp", WITH_SFT, True, {"pipeline_parallel_size": 2}),
        ("ddp", KTO, False, {"pipeline_parallel_size": 2}),
    ],
)
def test_every_layout_matches_plain_pytorch(layout, options, has_other_reference, settings, tmp_path):
    history = check(2, layout, tmp_path / "two", options, has_other_reference=has_other_reference, **settings)
    alone, _ = trained("ddp", "llama", options, has_other_reference, tmp_path / "one", {"global_batch_size": 4})
    for line, expected in zip(history, alone, strict=True):
        for name in [name for name in expected if "/" in name or name in ("kl", "nll_loss")]:
            assert line[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-5), name


@pytest.mark.parametrize("name", ["gemma", "mixtral", "gpt2_dropout"])
def test_windows_caps_experts_and_learned_positions_share_a_prompt_without_dropout(name, tmp_path):
    history = check(1, "ddp", tmp_path, DPO, name)
    assert history[0]["tokens"] == sum(len(ids) for pair in pairs(4) for ids in pair.values())
    assert history[0]["rewards/accuracies"] == 0


def test_a_model_that_fails_the_check_computes_each_prompt_twice(tmp_path, monkeypatch, caplog):
    """The check must see what goes wrong when a second answer's attention takes no notice of the layout."""
    from engines.kernels.attention.packed import Documents

    unshared = Documents.model_inputs
    monkeypatch.setattr(Documents, "model_inputs", lambda lengths, shared=None: unshared(lengths))
    history = check(1, "ddp", tmp_path, ORPO)
    assert "Each prompt is computed twice" in caplog.text
    assert history[0]["tokens"] == sum(len(pair["prompt_ids"]) + sum(map(len, pair.values())) for pair in pairs(4))


def test_answers_with_no_prompt_are_scored_from_their_second_token(tmp_path):
    examples = [pairs(1)[0] | {"prompt_ids": []}, *pairs(2)]
    options = {"ref_model": tiny.causal_lm(seed=1)}
    result = train_on("ddp", "llama", examples, options, output_dir=tmp_path, **PLAIN | {"num_train_epochs": 1})
    model = tiny.causal_lm()
    assert_same_curve(
        result.history, plain_preference_training(model, tiny.causal_lm(seed=1), examples, batch_size=4, lr=LR)
    )


def test_a_reference_with_more_positions_scores_the_same_tokens_of_ktos_partners(tmp_path):
    tables = []
    for name, reference in (("other", tiny.causal_lm()), ("own", None)):
        model, options = tiny.causal_lm(max_position_embeddings=25), {"loss_type": "kto", "ref_model": reference}
        train_on("ddp", model, examples_for("kto", 20), options, output_dir=tmp_path / name, max_steps=1)
        tables.append(ReferenceFile.read(tmp_path / name).tables)
    torch.testing.assert_close(*tables, rtol=1e-5, atol=0)


def ends_with_a_complete_trace(folder):
    from engines.backends.zero import deepspeed_adapter

    step, traces = deepspeed_adapter.step, []

    def watched(engine, divisor):
        traces.append(engine.optimizer.parameter_offload.get_param_coordinator().is_complete_trace())
        return step(engine, divisor)

    with mock.patch.object(deepspeed_adapter, "step", watched):
        train_on("zero3", "llama", examples_for("kto", 2), {"loss_type": "kto"}, output_dir=folder, max_steps=4)
    return traces[-1]


def test_zero3_learns_what_to_prefetch_although_kto_runs_a_forward_pass_before_each_step(tmp_path):
    assert all(on_ranks(1, ends_with_a_complete_trace, tmp_path))


def test_another_reference_runs_in_16_bits_with_no_master_weights_and_is_given_back_as_it_was(tmp_path):
    reference, dtypes = tiny.causal_lm(seed=1), set()
    reference.register_forward_pre_hook(
        lambda model, _: dtypes.update(p.dtype for p in model.parameters() if p.ndim > 1)
    )
    train_on("ddp", "llama", pairs(2), {"ref_model": reference}, output_dir=tmp_path, max_steps=1, bf16=True)
    assert dtypes == {torch.bfloat16}
    assert all(parameter.requires_grad for parameter in reference.parameters())
    torch.testing.assert_close(reference.state_dict(), tiny.causal_lm(seed=1).state_dict(), atol=0, rtol=0)


def test_bf16_follows_fp32(tmp_path):
    history, _ = on_ranks(2, trained, "zero2", "llama", WITH_SFT, True, tmp_path, {"bf16": True})[0]
    expected = plain_preference_training(
        tiny.causal_lm(), tiny.causal_lm(seed=1), pairs(9), batch_size=4, lr=LR, **WITH_SFT
    )
    assert_same_curve(history, expected, 0.02)
    assert not torch.isclose(torch.tensor(history[0]["loss"]), torch.tensor(expected[0]["loss"]), rtol=1e-7)
