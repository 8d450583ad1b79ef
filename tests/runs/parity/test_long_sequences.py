"""Tiled MLPs and offloaded activations give plain PyTorch's result on every layout.

A tile has 20 tokens here. In the first step the ranks have different numbers of tiles, and the last has none.
"""

from unittest import mock

import torch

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
    torch.compiler.set_stance(force_backend=lambda graph, inputs, **_: graph)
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
        Case("llama", LONG | {"torch_compile": True}),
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


def test_adapters_match_plain_peft(tmp_path):
    experts = {"target_modules": ("all-linear", "w1", "w2", "w3")}
    cases = [("zero3", "llama", {}, None), ("zero3", "llama", {}, 4), ("ddp", "mixtral", experts, None)]
    runs, expected = [], []
    for number, (layout, name, lora, bits) in enumerate(cases):
        base, start = tiny.save_causal_lm(tmp_path / f"base{number}", name), tmp_path / f"start{number}"
        adapter_runs.trained("ddp", base, start, lora, bits, {"learning_rate": 0, "max_steps": 1})
        model = plain_peft.adapted(base, start, bits)
        expected.append(plain_training(model, adapter_runs.ROWS, batch_size=4, epochs=1, make_optimizer=sgd(LR)))
        runs.append((adapter_runs.trained, layout, base, tmp_path / str(number), lora, bits, LONG))
    for (history, _), curve in zip(on_two_ranks(runs), expected, strict=True):
        assert_same_curve(history, curve)


def trained_on_pairs(folder):
    return preferences.train_on("zero3", "llama", preferences.pairs(9), output_dir=folder, **PLAIN | LONG).history


def test_dpo_matches_plain_pytorch(tmp_path):
    (history,) = on_two_ranks([(trained_on_pairs, tmp_path)])
    models = tiny.causal_lm().eval(), tiny.causal_lm().eval()
    assert_same_curve(
        history, preferences.plain_preference_training(*models, preferences.pairs(9), batch_size=4, lr=LR)
    )
