"""bitsandbytes' kernels take under 2**31 values. Real sizes are checked on `meta`, and real runs at a low limit."""

import json

import pytest
import torch
import transformers
from bitsandbytes.optim import AdamW32bit
from torch import nn

import engines
from engines.backends import size_limit
from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.optim import optimizers
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import assert_identical, history, train, weights

LOW_LIMIT = 5000
EIGHT_BITS = {"optim": "adamw_8bit", "max_steps": 4}


def groups_on_gpus(model, config, ranks, optim="adamw_8bit"):
    settings = engines.Settings(optim=optim, weight_decay=0.1)
    mesh = Mesh(World(torch.device("cuda"), size=ranks))
    optimizer = (
        optimizers.from_settings(model, settings, None) if optim != "sgd" else torch.optim.SGD(model.parameters())
    )
    size_limit.limit_sizes(
        optimizer, model, RunConfig(settings, config and DeepSpeedJson.load(config), torch.bfloat16, mesh)
    )
    return optimizer.param_groups


@pytest.mark.parametrize(("config", "ranks"), [("zero1", 1), ("zero2", 2), ("zero3", 4)])
def test_an_8b_models_shares_stay_under_2_to_the_30(config, ranks):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336))
    groups = groups_on_gpus(model, config, ranks)
    assert max(sum(p.numel() for p in group["params"]) for group in groups) / ranks < 2**30
    decays = [(id(p), group["weight_decay"]) for group in groups for p in group["params"]]
    assert sorted(decays) == sorted((id(p), 0.1 if p.ndim == 2 else 0) for p in model.parameters())
    assert len(groups_on_gpus(model, config, ranks, "sgd")) == 1


def test_a_tensor_that_is_too_large_alone_is_refused_where_the_kernels_would_get_it():
    model = nn.Embedding(2**18, 2**13, device="meta")
    for config, ranks in ((None, 8), ("zero2", 1)):
        with pytest.raises(engines.UsageError, match="cannot update weight: a rank holds 2,147,483,648 of its values"):
            groups_on_gpus(model, config, ranks)
    for config, ranks in (("zero2", 2), ("zero2_offload", 1)):
        assert len(groups_on_gpus(model, config, ranks)) == 1


@pytest.mark.parametrize("kind", [AdamW32bit, torch.optim.Adafactor])
def test_only_bitsandbytes_state_is_taken_to_have_overflowed(kind):
    run_config = RunConfig(engines.Settings(), None, torch.bfloat16, Mesh(World(torch.device("cuda"))))
    record = {"class": kind.__name__, "units": [[[2**31]]]}
    obstacle = size_limit.overflow_in(record, kind(nn.Linear(1, 1).parameters()), run_config)
    assert (obstacle is not None) == (kind is AdamW32bit)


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
