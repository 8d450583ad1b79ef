"""The sequence-to-sequence objective, against transformers' models on one unpadded example at a time."""

import copy
from dataclasses import replace

import pytest
import torch

from engines import Settings, UsageError
from engines.kernels.attention.encoder_decoder import CALL_COST, packed_rows
from engines.models import transformers_adapter
from engines.objectives.seq2seq.objective import Seq2Seq
from tests.support import encoder_decoders, tiny
from tests.support.encoder_decoders import token_losses

CPU = torch.device("cpu")
ROWS = encoder_decoders.rows(6)


def prepared(model, label_smoothing=0.0, **settings):
    objective = Seq2Seq(label_smoothing)
    return objective, objective.prepare(model, Settings(**settings), CPU, has_collator=False)


def loss_of(objective, collator, model, rows=ROWS):
    with objective.active(model):
        loss = objective.compute_loss(model, collator.collate(rows, range(len(rows)))).loss
        if loss.requires_grad:
            loss.backward()
    return loss.item()


def assert_plain_gradients(objective, collator, model, plain, label_smoothing=0.0):
    expected = torch.cat([token_losses(plain, row, label_smoothing) for row in ROWS]).sum()
    expected.backward()
    assert loss_of(objective, collator, model) == pytest.approx(expected.item(), rel=1e-5)
    largest = max(weight.grad.abs().max() for weight in plain.parameters() if weight.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad - theirs.grad).abs().max() <= 1e-5 * largest, name


@pytest.mark.parametrize("name", encoder_decoders.CONFIGS)
def test_each_family_gets_plain_pytorchs_gradients_from_its_fast_paths(name, caplog):
    model = encoder_decoders.model(name)
    plain = copy.deepcopy(model)
    objective, collator = prepared(model, 0.1)
    assert (collator.packed, objective.fuses_loss) == (name != "longt5", True), caplog.text
    assert "model's own" not in caplog.text
    assert_plain_gradients(objective, collator, model, plain, 0.1)


@pytest.mark.parametrize("name", ["t5", "t5gemma"])
@pytest.mark.parametrize("call_cost", [0, CALL_COST["cuda"]])
def test_recomputed_layers_and_any_grouping_give_the_same_gradients(name, call_cost):
    model = encoder_decoders.model(name).train()
    plain = copy.deepcopy(model)
    transformers_adapter.enable_activation_checkpointing(model)
    objective, collator = prepared(model, packing=True)
    assert_plain_gradients(objective, replace(collator, call_cost=call_cost), model, plain)


def test_the_plain_paths_give_the_same_gradients():
    model = encoder_decoders.model("mbart")
    plain = copy.deepcopy(model)
    assert_plain_gradients(*prepared(model, 0.2, packing=False, fused_loss=False), model, plain, 0.2)


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_few_targets_and_long_sources_in_bf16_give_the_gradients_of_fp32_to_its_rounding(name):
    """They take other paths on a CPU. The dropout is too rare to drop anything."""
    changes = {"dropout_rate": 1e-12} if name == "t5" else {"attention_dropout": 1e-12, "max_position_embeddings": 200}
    model, rows = (
        encoder_decoders.model(name, **changes).train(),
        [{"input_ids": range(3, 150), "labels": range(3, 30)}],
    )
    plain = copy.deepcopy(model)
    objective, collator = prepared(model, 0.1)
    with objective.active(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = objective.compute_loss(model, collator.collate(rows, [0])).loss
        (loss / 27).backward()
    token_losses(plain, rows[0], 0.1).mean().backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (model, plain))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_an_evaluations_loss_is_not_smoothed():
    model = encoder_decoders.model().eval()
    with torch.no_grad():
        expected = torch.cat([token_losses(model, row) for row in ROWS]).sum().item()
        assert loss_of(*prepared(model, 0.3), model) == pytest.approx(expected, rel=1e-5)


def test_no_layer_is_dropped_so_that_all_ranks_run_the_same_ones():
    model = encoder_decoders.model("m2m_100", encoder_layerdrop=0.99, decoder_layerdrop=0.99).train()
    assert_plain_gradients(*prepared(model), model, encoder_decoders.model("m2m_100"))


def test_a_padding_token_in_one_text_does_not_move_the_positions_of_another():
    model = encoder_decoders.model("m2m_100")
    rows = [{"input_ids": [5, 0, 6, 7, 8], "labels": [9, 0, 4, 3]}, {"input_ids": [7, 8, 9], "labels": [4, 5, 6]}]
    run = *prepared(model), model
    assert loss_of(*run, rows) == pytest.approx(loss_of(*run, rows[:1]) + loss_of(*run, rows[1:]), rel=1e-5)


def test_short_examples_are_not_padded_to_a_long_one():
    sources, targets = packed_rows([2000, *[30] * 200], [100, *[30] * 200], CALL_COST["cuda"])
    assert (sources["shapes"], targets["shapes"]) == ([[1, 2000], [200, 30]], [[1, 100], [200, 30]])


def test_a_causal_model_is_refused():
    with pytest.raises(UsageError, match="is not an encoder-decoder"):
        prepared(tiny.causal_lm())
