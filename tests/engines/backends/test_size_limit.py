"""bitsandbytes' kernels take under 2**31 values. Real sizes are checked on the meta device."""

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
def test_an_8b_models_partitions_stay_under_2_to_the_30(config, ranks):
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
    reason = size_limit.overflow_in(record, kind(nn.Linear(1, 1).parameters()), run_config)
    assert (reason is not None) == (kind is AdamW32bit)
