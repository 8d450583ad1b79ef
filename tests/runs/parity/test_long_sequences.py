"""Tiled MLPs and offloaded activations give plain PyTorch's result on every layout.

A tile has 20 tokens here. In the first step the ranks have different numbers of tiles, and the last has none.
"""

from unittest import mock

from engines.kernels import offloading
from engines.kernels.tiling import mlps
from tests.support import adapter_runs, plain_peft, preferences, tiny
from tests.support.model_parallel import PADDED, PIPELINE, TENSOR, Case, zero
from tests.support.parity import LR, ONE_EPOCH, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd

LONG = ONE_EPOCH | {"offload_activations": True}


def tiled(runs):
    """Each run's result, and whether it tiled anything."""
    mlps.TILE_TOKENS["cpu"], offloading.CHUNK_BYTES = 20, 1024
    outcomes = []
    for function, *arguments in runs:
        with mock.patch.object(mlps, "in_tiles", wraps=mlps.in_tiles) as in_tiles:
            outcomes.append((function(*arguments), in_tiles.called))
    return outcomes


def on_two_ranks(runs):
    results, were_tiled = zip(*on_ranks(2, tiled, runs)[0], strict=True)
    assert all(were_tiled)
    return results


def trained(case, folder):
    result = case.train(folder, eval_data=case.rows(7, seed=1))
    return result.history, result.metrics["eval_loss"], result.model.state_dict()


def test_every_layout_matches_plain_pytorch(tmp_path):
    cases = [
        Case("llama", LONG),
        Case("gpt2", LONG | PADDED | zero("zero1")),
        Case("llama", LONG | zero("zero2")),
        # Two epochs, so that ZeRO-3 goes back and forth between its traces.
        Case("gemma", LONG | zero("zero3") | {"num_train_epochs": 2}),
        Case("mixtral", LONG | zero("zero3")),
        Case("llama", LONG | TENSOR),
        Case("llama", LONG | PIPELINE, {"num_hidden_layers": 4}),
        Case("llama", LONG | zero("zero2") | {"bf16": True}),
        Case("llama", LONG | {"bf16": True}),
    ]
    results = on_two_ranks([(trained, case, tmp_path / str(number)) for number, case in enumerate(cases)])
    for case, (history, eval_loss, weights) in zip(cases, results, strict=True):
        print(case)
        (model, expected), is_bf16 = case.expected(), case.settings.get("bf16")
        assert_same_curve(history, expected, 0.02 if is_bf16 else 1e-5)
        assert_same_weights(weights, model.state_dict(), 0.005 if is_bf16 else 1e-5)
        assert is_bf16 or abs(eval_loss / case.loss(model.eval(), case.rows(7, seed=1)).item() - 1) < 1e-5


def trained_on_pairs(folder):
    return preferences.train_on("zero3", "llama", preferences.pairs(9), output_dir=folder, **PLAIN | LONG).history


def test_lora_and_dpo_match_plain_pytorch_under_zero3(tmp_path):
    """test_sharded_adapters.py has tiles on quantised weights and adapted experts."""
    base = tiny.save_causal_lm(tmp_path / "base")
    adapter_runs.trained("ddp", base, tmp_path / "start", {}, None, {"learning_rate": 0, "max_steps": 1})
    lora = adapter_runs.trained, "zero3", base, tmp_path / "lora", {}, None, LONG
    (lora_history, _), dpo_history = on_two_ranks([lora, (trained_on_pairs, tmp_path / "dpo")])
    adapted = plain_peft.adapted(base, tmp_path / "start")
    expected = plain_training(adapted, adapter_runs.ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR))
    assert_same_curve(lora_history, expected)
    models = tiny.causal_lm().eval(), tiny.causal_lm().eval()
    expected = preferences.plain_preference_training(*models, preferences.pairs(9), batch_size=4, lr=LR)
    assert_same_curve(dpo_history, expected)
