"""Tiles and offloaded activations on a CUDA device, where the copies really run beside the computation."""

import pytest
import torch

import engines
from engines.kernels import offloading
from engines.kernels.tiling.mlps import TILE_TOKENS
from engines.models.source import enable_activation_checkpointing
from engines.objectives.causal_lm.objective import CausalLM
from tests.support import tiny
from tests.support.gpus import device, failed_trials, in_precision, logged, on_gpus, wider_qwen
from tests.support.layouts import train_on
from tests.support.parity import LR, ONE_EPOCH, PLAIN
from tests.support.ranks import IS_REHEARSAL
from tests.support.reference import assert_same_curve, plain_training, sgd

pytestmark = pytest.mark.gpu
RUNS = [("ddp", "fp32", 1e-4), ("ddp", "bf16", 0.03), ("zero3", "bf16", 0.03)]
LAYERS, HIDDEN_SIZE, TOKENS = (4, 32, 64) if IS_REHEARSAL else (16, 512, 16_384)


def curves(folder):
    TILE_TOKENS[device().type], offloading.CHUNK_BYTES = 16, 4096
    histories = []
    with logged() as log:
        for number, (layout, precision, _) in enumerate(RUNS):
            settings = PLAIN | ONE_EPOCH | in_precision(precision) | {"offload_activations": True}
            result = train_on(layout, wider_qwen(), tiny.rows(10), output_dir=folder / str(number), **settings)
            histories.append(result.history)
        return histories, log()


def test_tiled_and_offloaded_runs_follow_plain_pytorch(tmp_path):
    histories, log = on_gpus(1, curves, tmp_path)
    expected = plain_training(wider_qwen(), tiny.rows(10), batch_size=4, epochs=1, make_optimizer=sgd(LR))
    assert "in tiles of up to 16 tokens" in log and not failed_trials(log)
    for history, (_, _, tolerance) in zip(histories, RUNS, strict=True):
        assert_same_curve(history, expected, tolerance)


def gradients_and_held_bytes(offloads, stalled):
    """Of three micro-batches, which reuse the buffers. With a stream stalled, a missing wait for it must show."""
    model = tiny.causal_lm(num_hidden_layers=LAYERS, hidden_size=HIDDEN_SIZE).to(device()).train()
    enable_activation_checkpointing(model)
    objective, settings = CausalLM(), engines.Settings(gradient_checkpointing=True, offload_activations=offloads)
    collator = objective.prepare(model, settings, device(), has_collator=False)

    def stall(*_):
        with torch.cuda.stream(objective.offload._host._stream if stalled == "copies" else None):
            torch.cuda._sleep(10**7)

    if stalled and not IS_REHEARSAL:
        for layer in model.model.layers:
            layer.register_forward_pre_hook(stall)
            layer.register_full_backward_pre_hook(stall)
    torch.manual_seed(0)
    for _ in range(3):
        rows = [{"input_ids": ids} for ids in torch.randint(256, (TOKENS // 32, 32))]
        batch, before = collator.collate(rows, range(len(rows))).to(device()), torch.cuda.memory_allocated()
        with objective.active(model):
            loss = objective.compute_loss(model, batch).loss
            held = torch.cuda.memory_allocated() - before
            loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu(), held


def errors_and_savings():
    expected, held = gradients_and_held_bytes(False, None)
    outcomes = [gradients_and_held_bytes(True, stalled) for stalled in (None, "copies", "computation")]
    return [(float((ours - expected).norm() / expected.norm()), held - own) for ours, own in outcomes]


def test_offloading_frees_the_inputs_and_keeps_the_gradient_whichever_stream_is_behind():
    for error, saved_bytes in on_gpus(1, errors_and_savings):
        assert error < 1e-5
        assert IS_REHEARSAL or saved_bytes >= (LAYERS - 2) * TOKENS * HIDDEN_SIZE * 4
