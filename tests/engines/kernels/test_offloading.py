"""Offloaded activations come back unchanged, leave the device in between, and reuse their host memory."""

import weakref

import pytest
import torch

from engines import Settings, UsageError
from engines.kernels import offloading
from engines.models.source import enable_activation_checkpointing
from tests.support import tiny
from tests.support.parity import prepared

LAYERS, CHUNK = 4, 1024


def test_inputs_are_released_and_come_back_to_the_bit_in_reused_chunks(monkeypatch):
    monkeypatch.setattr(offloading, "CHUNK_BYTES", CHUNK)
    model, inputs = tiny.causal_lm(num_hidden_layers=LAYERS).train(), []
    enable_activation_checkpointing(model)
    objective, collator = prepared(model, offload_activations=True)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))

    def outcome(length):
        model.zero_grad()
        inputs.clear()
        with objective.active(model):
            loss = objective.compute_loss(model, collator.collate([{"input_ids": list(range(length))}], [0])).loss
            held = [storage() is not None for storage in inputs]
            loss.backward()
        return held, [parameter.grad for parameter in model.parameters()]

    held, gradients = zip(*map(outcome, (30, 21, 30)), strict=True)
    assert held[0] == [False] * (LAYERS - 1) + [True]
    # An input of 30 tokens has 3,840 bytes.
    assert objective.offload.host_bytes == LAYERS * 4 * CHUNK
    objective.offload = offloading.ActivationOffload()
    held, expected = zip(*map(outcome, (30, 21, 30)), strict=True)
    assert held[0] == [True] * LAYERS
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)


def test_it_turns_on_gradient_checkpointing_and_refuses_what_it_cannot_serve():
    assert Settings(offload_activations=True).gradient_checkpointing
    with pytest.raises(UsageError, match="turns that off"):
        Settings(offload_activations=True, gradient_checkpointing=False)
    with pytest.raises(UsageError, match="Linear is not one of transformers' models"):
        offloading.ActivationOffload.of(torch.nn.Linear(1, 1), Settings(offload_activations=True), torch.device("cpu"))
