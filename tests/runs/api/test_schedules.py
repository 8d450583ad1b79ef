"""The learning rate of each step, against Hugging Face's schedules and DeepSpeed's engine."""

import math

import pytest
import torch
import transformers

import engines
from engines.optim import schedules
from tests.support import tiny
from tests.support.ranks import on_ranks

STEPS, PEAK = 12, 1e-3


def learning_rates(folder, **settings):
    common = {"max_steps": STEPS, "learning_rate": PEAK, "save_steps": 0, "bf16": False, "output_dir": folder}
    train = engines.train_clm_ds if "deepspeed" in settings else engines.train_clm
    result = train(tiny.causal_lm(), tiny.rows(3)[1:], engines.Settings(**common | settings))
    return [line["learning_rate"] for line in result.history]


@pytest.mark.parametrize(
    ("settings", "name", "warmup"),
    [
        ({}, "cosine", 1),
        ({"warmup_steps": 4}, "cosine", 4),
        ({"warmup_steps": 0}, "cosine", 0),
        ({"lr_scheduler_type": "linear", "warmup_ratio": 0.2}, "linear", 3),
        ({"lr_scheduler_type": "constant"}, "constant", 0),
        ({"lr_scheduler_type": "constant", "warmup_steps": 3}, "constant_with_warmup", 3),
    ],
)
def test_the_learning_rate_follows_hugging_faces_curve(settings, name, warmup, tmp_path):
    assert learning_rates(tmp_path, **settings) == pytest.approx(trainers_curve(name, {}, warmup), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("warmup_stable_decay", {"num_decay_steps": 5, "min_lr_ratio": 0.1, "decay_type": "1-sqrt"}),
        ("warmup_stable_decay", {"num_decay_steps": 3, "num_stable_steps": 4}),
        ("polynomial", {"power": 2}),
        ("inverse_sqrt", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_a_schedule_with_arguments_follows_hugging_faces_curve(name, kwargs):
    assert curve(name, kwargs) == pytest.approx(trainers_curve(name, kwargs), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "kwargs", "floor"),
    [
        ("cosine_with_min_lr", {}, {"min_lr": 1e-4}),
        ("polynomial", {"power": 2}, {"lr_end": 1e-4}),
    ],
)
def test_min_lr_is_the_floor_of_any_schedule(name, kwargs, floor):
    assert curve(name, kwargs, min_lr=1e-4) == pytest.approx(trainers_curve(name, kwargs | floor), rel=1e-9)


def curve(name, kwargs, **others):
    settings = engines.Settings(lr_scheduler_type=name, lr_scheduler_kwargs=kwargs, warmup_steps=2, **others)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    schedule = schedules.from_settings(optimizer, settings, STEPS)
    return [schedule(step) or optimizer.param_groups[0]["lr"] for step in range(STEPS)]


def trainers_curve(name, kwargs, warmup=2):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler = transformers.get_scheduler(name, optimizer, warmup, STEPS, kwargs)
    rates = []
    for _ in range(STEPS):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


def test_the_flags_set_both_ends_of_the_cosine(tmp_path):
    rising = [1e-6 + (PEAK - 1e-6) * step / 4 for step in range(4)]
    falling = [1e-5 + (PEAK - 1e-5) * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    assert learning_rates(tmp_path, warmup_steps=4, warmup_lr_init=1e-6, min_lr=1e-5) == pytest.approx(rising + falling)


def test_a_floor_above_the_peak_is_refused(tmp_path):
    with pytest.raises(engines.UsageError, match=r"--min_lr 0.01 is above the peak, --learning_rate 0.001"):
        learning_rates(tmp_path, min_lr=1e-2)


def ours_and_deepspeeds(scheduler, folder):
    import deepspeed

    config = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 5000}, "scheduler": scheduler}
    ours = learning_rates(folder, deepspeed=config)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"train_batch_size": 1})
    theirs = []
    for _ in range(STEPS):
        engine.backward(engine(torch.ones(2)).sum())
        theirs += engine.get_lr()
        engine.step()
    return ours, theirs


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": PEAK, "warmup_num_steps": 5}},
        {"type": "WarmupDecayLR", "params": {"warmup_max_lr": PEAK, "warmup_num_steps": 3, "total_num_steps": STEPS}},
        {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "total_num_steps": STEPS}},
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_a_jsons_own_scheduler_gives_the_learning_rates_that_deepspeed_would(scheduler, tmp_path):
    ((ours, theirs),) = on_ranks(1, ours_and_deepspeeds, scheduler, tmp_path)
    assert ours == pytest.approx(theirs, rel=1e-9)
