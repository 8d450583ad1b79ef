"""The optimizers that save memory take their own libraries' steps, on any layout and across a resume on another."""

import logging

import bitsandbytes
import pytest
import torch
from transformers.optimization import Adafactor

import engines
from tests.support import tiny
from tests.support.layouts import train_on
from tests.support.model_parallel import PIPELINE, PLAIN, TENSOR
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training

ROWS = tiny.rows(12)
LR, DECAY, EPSILON = 1e-2, 0.1, 1e-4
SETTINGS = PLAIN | {"learning_rate": LR, "weight_decay": DECAY, "adam_epsilon": EPSILON, "max_grad_norm": 0.3}
SETTINGS |= {"num_train_epochs": 1, "save_steps": 1}


def plain(optim, name):
    def make_optimizer(model):
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": DECAY},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        if optim == "adafactor":
            return Adafactor(groups, LR, scale_parameter=False, relative_step=False)
        return bitsandbytes.optim.AdamW(groups, LR, eps=EPSILON, optim_bits=8 if "8bit" in optim else 32)

    model = tiny.causal_lm(name)
    return plain_training(model, ROWS, batch_size=4, epochs=1, make_optimizer=make_optimizer, max_norm=0.3), model


def relayed(folder, optim, name, layouts):
    """The first layout trains every step, and each further one resumes a step later than the one before it."""
    for step, (layout, settings) in enumerate(layouts):
        resumed = {"resume_from_checkpoint": folder / f"{step - 1}/checkpoint-{step}"} if step else {}
        settings = SETTINGS | settings | resumed | {"optim": optim, "output_dir": folder / str(step)}
        result = train_on(layout, name, ROWS, **settings)
    return result.history, result.model.state_dict()


def all_relayed(folder, cases):
    return [relayed(folder / str(number), *case) for number, case in enumerate(cases)]


def check(ranks, cases, folder):
    for (optim, name, _), (history, weights) in zip(cases, on_ranks(ranks, all_relayed, folder, cases)[0], strict=True):
        expected, model = plain(optim, name)
        assert_same_curve(history, expected)
        assert_same_weights(weights, model.state_dict())


def test_sharded_optimizers_match_transformers_and_bitsandbytes_across_resumes(tmp_path):
    cases = [
        ("adafactor", "llama", [("zero1", TENSOR), ("ddp", PIPELINE), ("zero3_offload", {})]),
        # The experts' weights are stacks of matrices.
        ("adafactor", "mixtral", [("zero2", {}), ("zero3", {})]),
        ("paged_adamw_32bit", "llama", [("zero2", {}), ("ddp", TENSOR)]),
    ]
    check(2, cases, tmp_path)


def test_paged_8_bit_adamw_matches_bitsandbytes_and_says_what_depends_on_the_layout(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        history, weights = relayed(tmp_path, "paged_adamw_8bit", "llama", [("ddp", {}), ("ddp", {})])
    expected, model = plain("paged_adamw_8bit", "llama")
    assert_same_curve(history, expected)
    # A moment on the edge between two codes may be rounded either way.
    difference = torch.cat([(weights[name] - value).flatten() for name, value in model.state_dict().items()])
    assert difference.abs().quantile(0.999) == pytest.approx(0, abs=1e-5)
    assert "the result depends slightly on the layout" in caplog.text
    assert "is not paged" in caplog.text


def test_a_deepspeed_config_may_name_adafactor_as_the_flag_does(tmp_path, caplog):
    def train(name, kind, **flags):
        settings = {key: value for key, value in SETTINGS.items() if key != "optim"} | {"save_steps": 0, **flags}
        config = {"optimizer": {"type": kind, "params": {"lr": "auto"}}}
        return train_on("zero0", "llama", ROWS, deepspeed=config, output_dir=tmp_path / name, **settings).history

    with caplog.at_level(logging.INFO):
        assert_same_curve(history := train("alone", "Adafactor"), plain("adafactor", "llama")[0])
    assert "With --optim adafactor the result does not depend on the layout" in caplog.text
    assert_same_curve(train("both", "Adafactor", optim="adafactor"), history)
    with pytest.raises(engines.UsageError, match=r'is AdamW, but \S+ is adafactor\. Remove the "optimizer" block'):
        train("conflict", "AdamW", optim="adafactor")
