"""NCCL starts without the transports that hang on RTX 40 cards with an old driver."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import environment

from engines.distributed import world

VARIABLES = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


@pytest.mark.parametrize(
    ("card", "driver", "given", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "535.104.05", {}, ["1", "1"]),
        ("NVIDIA GeForce RTX 4090", "535.104.05", {"NCCL_IB_DISABLE": "0"}, ["1", "0"]),
        ("NVIDIA GeForce RTX 4090", "550.54.14", {}, [None, None]),
        ("NVIDIA H100", "535.104.05", {}, [None, None]),
    ],
)
def test_broken_transports_are_disabled_before_nccl_starts(card, driver, given, expected, monkeypatch):
    launched = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    at_start = []
    monkeypatch.setattr(os, "environ", launched | given)
    monkeypatch.setattr(environment, "get_gpu_info", lambda: ([card, card], 2))
    monkeypatch.setattr(environment, "get_driver_version", lambda: driver)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(world, "select_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(world, "_start_process_group", lambda *_, **__: at_start.extend(map(os.environ.get, VARIABLES)))
    world.launched(60)
    assert at_start == expected
