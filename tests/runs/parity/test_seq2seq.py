"""An encoder-decoder trains as in plain PyTorch on every data parallel layout, and resumes exactly."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

import engines
from engines.distributed import world
from engines.objectives.seq2seq.objective import Seq2Seq
from engines.trainer.fit import fit
from engines.trainer.task import Task
from tests.support import encoder_decoders, runs
from tests.support.encoder_decoders import token_losses
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, sgd

# The last step has one example, so one of two ranks has none.
ROWS, HELD_OUT = encoder_decoders.rows(6), encoder_decoders.rows(3, seed=1)
BATCH, SMOOTHING, LEARNING_RATE = 5, 0.1, 0.05
SETTINGS = {"bf16": False, "optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant"}
SETTINGS |= {"warmup_steps": 0, "max_grad_norm": 0, "shuffle": False, "num_train_epochs": 1, "save_steps": 0}
SETTINGS |= {"global_batch_size": BATCH, "max_tokens_per_microbatch": 90, "weight_decay": 0}
CASES = [("ddp", "t5"), ("zero1", "marian"), ("zero2", "flan-t5"), ("zero3", "t5"), ("zero3", "marian")]
REFUSED = {
    "tensor_parallel_size": "it has both an encoder and a decoder",
    "pipeline_parallel_size": "it has both an encoder and a decoder",
    "sequence_parallel_size": "only for the clm and dpo jobs",
}


def train(layout, base, folder, callbacks=(), **settings):
    model = engines.Pretrained(base, auto_class=AutoModelForSeq2SeqLM)
    settings = engines.Settings(**SETTINGS | settings, output_dir=folder, deepspeed=deepspeed_config(layout))
    task = Task(model, Seq2Seq(SMOOTHING), ROWS, HELD_OUT, callbacks=callbacks)
    return fit(task, settings, world.launched(settings.ddp_timeout)).metrics


def train_all(folder):
    for layout, name in CASES:
        train(layout, folder / name, folder / f"{layout}-{name}", gradient_checkpointing=layout == "zero3")
    refusals = {}
    loading_fails = mock.patch("engines.models.pretrained.PretrainedHandle.tensors", side_effect=AssertionError)
    for flag in REFUSED:
        with loading_fails, pytest.raises(engines.UsageError) as refusal:
            train("ddp", folder / "t5", folder / "refused", **{flag: 2})
        refusals[flag] = str(refusal.value)
    return refusals


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seq2seq")
    for name in {name for _, name in CASES}:
        encoder_decoders.save(folder / name, name)
    return folder


@pytest.fixture(scope="module")
def refusals(bases):
    return on_ranks(2, train_all, bases)


@pytest.fixture(scope="module")
def trained(bases, refusals):
    train("ddp", bases / "flan-t5", bases / "alone-flan-t5")
    return bases


@pytest.mark.parametrize(("layout", "name"), [*CASES, ("alone", "flan-t5")])
def test_gradients_weights_and_metrics_are_those_of_plain_pytorch(trained, layout, name):
    plain, expected = AutoModelForSeq2SeqLM.from_pretrained(trained / name).train(), []
    if name == "marian":
        # Its class freezes them, and `from_pretrained` may not.
        plain.model.encoder.embed_positions.requires_grad_(False)
        plain.model.decoder.embed_positions.requires_grad_(False)
    optimizer = sgd(LEARNING_RATE)(plain)
    for rows in (ROWS[:BATCH], ROWS[BATCH:]):
        loss = torch.cat([token_losses(plain, row, SMOOTHING) for row in rows]).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), torch.inf)
        optimizer.step()
        expected.append({"loss": loss.item(), "grad_norm": norm.item()})

    run = trained / f"{layout}-{name}"
    history = runs.history(run)
    assert_same_curve(history, expected)
    assert_same_weights(AutoModelForSeq2SeqLM.from_pretrained(run).state_dict(), plain.state_dict())
    eval_loss = torch.cat([token_losses(plain, row) for row in HELD_OUT]).mean().item()
    assert history[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-5)


@pytest.mark.parametrize(("flag", "reason"), REFUSED.items())
def test_model_parallelism_is_refused_on_every_rank_before_weights_load(refusals, flag, reason):
    assert all(f"--{flag}" in messages[flag] and reason in messages[flag] for messages in refusals)


def test_a_run_with_dropout_resumes_exactly(tmp_path):
    base = encoder_decoders.save(tmp_path / "base", "flan-t5", dropout_rate=0.1)
    settings = {"optim": "adamw", "max_steps": 3, "shuffle": True, "bf16": True, "save_steps": 3}
    train("ddp", base, tmp_path / "straight", **settings)
    with pytest.raises(engines.TrainingStopped):
        train("ddp", base, tmp_path / "resumed", [runs.Signal(1)], **settings)
    train("ddp", base, tmp_path / "resumed", **settings, **runs.AUTO)
    runs.assert_identical(tmp_path / "resumed", tmp_path / "straight")
