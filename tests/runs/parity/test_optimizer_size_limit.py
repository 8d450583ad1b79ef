"""bitsandbytes' kernels take under 2**31 values. These runs have a much lower limit."""

import json

import pytest
import torch
from bitsandbytes.optim import AdamW32bit

import engines
from engines.backends import size_limit
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import assert_identical, history, train, weights

LOW_LIMIT = 5000
EIGHT_BITS = {"optim": "adamw_8bit", "max_steps": 4}


def with_a_callers_groups(layout, folder, limit):
    """Its state is in 32 bits, so the result does not depend on where the groups are split."""
    made = []

    def optimizer(parameters):
        made.append(AdamW32bit([{"params": parameters[:-3]}, {"params": parameters[-3:], "lr": 3e-3}], 1e-2, eps=1e-4))
        return made[0]

    def scheduler(optimizer, total_steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 3e-3], total_steps, pct_start=0.5)

    size_limit._MAX_SHARE = limit
    settings = engines.Settings(global_batch_size=4, max_steps=4, bf16=False, output_dir=folder, deepspeed=layout)
    engine = engines.train_clm_ds if layout else engines.train_clm_dist
    engine(tiny.causal_lm("llama_tied"), tiny.rows(10), settings, optimizer=optimizer, scheduler=scheduler)
    return max(parameter.numel() for parameter in made[0].state)


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsplit")
    on_ranks(1, with_a_callers_groups, None, folder, LOW_LIMIT)
    return folder


@pytest.mark.parametrize("config", ["zero1", "zero2", "zero3"])
def test_split_groups_follow_a_schedule_for_each_of_the_callers(config, unsplit, tmp_path):
    assert max(on_ranks(2, with_a_callers_groups, config, tmp_path, LOW_LIMIT)) <= LOW_LIMIT
    assert_same_curve(history(tmp_path), history(unsplit))
    assert_same_weights(weights(tmp_path), weights(unsplit))


def train_and_resume(folder, first_limit):
    size_limit._MAX_SHARE = first_limit
    train("zero2", folder / "first", EIGHT_BITS)
    size_limit._MAX_SHARE = LOW_LIMIT
    train("zero2", folder / "resumed", EIGHT_BITS | {"resume_from_checkpoint": folder / "first/checkpoint-2"})


def largest_unit(checkpoint):
    record = json.loads((checkpoint / "checkpoint.json").read_text())["optimizer"]
    return max(unit[0] for units in record["units"] for unit in units)


@pytest.mark.parametrize("first_limit", [LOW_LIMIT, 10**9], ids=["split", "saved_before_groups_were_split"])
def test_8_bit_state_resumes_in_the_groups_that_it_was_saved_in(first_limit, tmp_path):
    on_ranks(2, train_and_resume, tmp_path, first_limit)
    assert_identical(tmp_path / "resumed", tmp_path / "first")
    assert (largest_unit(tmp_path / "first/checkpoint-2") > LOW_LIMIT) == (first_limit > LOW_LIMIT)


def resume_from_an_overflow(folder):
    train("zero2", folder / "first", EIGHT_BITS)
    size_limit._MAX_SHARE, size_limit._overflows = LOW_LIMIT, lambda values, _: values > 2 * LOW_LIMIT
    resumed = EIGHT_BITS | {"resume_from_checkpoint": folder / "first/checkpoint-2", "save_steps": 1}
    with pytest.raises(engines.UsageError, match=r"did not update them all. To go on with a new optimizer"):
        train("zero2", folder / "refused", resumed)
    train("zero2", folder / "resumed", resumed | {"resume_with_changes": True})


def test_state_that_overflowed_is_refused_and_a_new_optimizer_is_split(tmp_path):
    on_ranks(1, resume_from_an_overflow, tmp_path)
    assert largest_unit(tmp_path / "resumed/checkpoint-3") < 2 * LOW_LIMIT
