"""Packing and the fused loss change nothing, and are left out where they would."""

import pytest
import torch
import transformers

import engines
from tests.support import tiny
from tests.support.largest_tensor import LargestTensor
from tests.support.parity import LR, PLAIN, prepared
from tests.support.reference import assert_same_curve, plain_training, sgd, token_losses


@pytest.mark.parametrize("name", ["llama", "qwen", "gpt2", "gpt_neox", "gemma", "mixtral"])
def test_changing_one_document_in_a_pack_changes_nothing_in_its_neighbours(name):
    model = tiny.causal_lm(name).eval()
    objective, collator = prepared(model, packing=True)

    def logits(middle):
        rows = [tiny.rows(4)[3], {"input_ids": middle}, tiny.rows(1)[0]]
        with objective.active(model), torch.no_grad():
            return model(**collator.collate(rows, range(3)).inputs, use_cache=False).logits[0].split([31, 3, 60])

    one, other = logits([1, 2, 3]), logits([7, 8, 9])
    # A mixture's matmuls are shaped by all the tokens that chose an expert, which shows in the last bits.
    rounding = 1e-7 if name == "mixtral" else 0
    torch.testing.assert_close((one[0], one[2]), (other[0], other[2]), atol=rounding, rtol=0)
    assert not torch.allclose(one[1], other[1])


def test_a_long_pack_makes_neither_the_full_logits_nor_a_quadratic_mask():
    tokens, vocabulary = 3000, 1000
    model = tiny.causal_lm(vocab_size=vocabulary, max_position_embeddings=tokens)
    ids = torch.randint(vocabulary, (tokens,)).tolist()
    rows = [{"input_ids": part, "labels": part} for part in (ids[:2000], ids[2000:])]
    objective, collator = prepared(model)
    with objective.active(model), LargestTensor() as largest:
        loss = objective.compute_loss(model, collator.collate(rows, range(2))).loss
        loss.backward()
    assert largest.size <= 512 * vocabulary

    gradient = model.lm_head.weight.grad
    model.zero_grad()
    expected = torch.cat([token_losses(model, row) for row in rows]).sum()
    expected.backward()
    torch.testing.assert_close((loss, gradient), (expected, model.lm_head.weight.grad), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "phi3", "gpt2", "olmo2"]
)
def test_full_sized_models_take_both_fast_paths_with_no_weights_loaded(model_type):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type))
    assert prepared(model, packing=True, fused_loss=True)[1].packed


def state_space_model():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4)
    return transformers.MambaForCausalLM(config)


def test_a_state_space_model_is_padded_says_so_and_matches_plain_pytorch(tmp_path, caplog):
    settings = engines.Settings(**PLAIN, bf16=False, output_dir=tmp_path)
    result = engines.train_clm(state_space_model(), tiny.rows(5), settings)
    assert "--packing is off, and examples are padded" in caplog.text
    expected = plain_training(state_space_model(), tiny.rows(5), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(result.history, expected)


def test_a_router_loss_is_kept(caplog):
    model = tiny.causal_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    objective, collator = prepared(model)
    assert "adds a router loss" in caplog.text
    row = tiny.rows(1)[0]
    with objective.active(model):
        outcome = objective.compute_loss(model, collator.collate([row], [0]))
    ids = torch.tensor([row["input_ids"]])
    torch.testing.assert_close(outcome.loss / outcome.targets, model(input_ids=ids, labels=ids).loss)


def test_a_fast_path_that_is_asked_for_by_name_stops_the_run_instead():
    with pytest.raises(engines.UsageError, match="--packing cannot be used"):
        prepared(state_space_model(), packing=True)
    with pytest.raises(engines.UsageError, match=r"--fused_loss cannot be used: .* router loss"):
        prepared(tiny.causal_lm("mixtral", output_router_logits=True), fused_loss=True)
