"""Which devices the ranks of a run may take. What torch says of GPUs is a stand-in."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import engines
from engines.distributed import world
from tests.support.ranks import on_ranks

GPU = torch.device("cuda", 0)


def join_deepspeed_on_a_gpu():
    from engines.backends.zero import deepspeed_adapter

    deepspeed_adapter.join(world.World(GPU))


def test_deepspeed_on_another_device_than_the_run_is_refused():
    with pytest.raises(engines.UsageError, match="runs on cuda, but DeepSpeed chose cpu"):
        on_ranks(1, join_deepspeed_on_a_gpu)


def launch_on_gpus(backend, uuids):
    """Each rank sees one GPU, as device 0, in a group of the caller's that passes for the backend's."""
    dist.init_process_group("gloo")
    dist.get_backend_config = lambda: f"cuda:{backend}"
    world.select_device = lambda _: GPU
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=uuids[dist.get_rank()])
    try:
        return world.launched(60).sum([1])
    except engines.UsageError as error:
        return str(error)


def test_nccl_ranks_on_one_gpu_are_all_refused():
    for message in on_ranks(3, launch_on_gpus, "nccl", "aba"):
        assert message.startswith("ranks 0 and 2 would share one GPU")


@pytest.mark.parametrize(("backend", "uuids"), [("nccl", "ab"), ("gloo", "aa")])
def test_a_gpu_bound_to_each_task_and_gloo_ranks_on_one_gpu_are_allowed(backend, uuids):
    assert on_ranks(2, launch_on_gpus, backend, uuids) == [[2], [2]]
