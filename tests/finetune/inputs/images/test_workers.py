"""How many data loader workers decode images by default."""

import os
import shutil
from types import SimpleNamespace

import pytest

import engines
from engines.distributed.world import one_device
from finetune.inputs.images.workers import default_workers

IMAGE_BYTES = 4 * 3 * 224 * 224


@pytest.mark.parametrize(
    ("cores", "megabytes", "workers"), [(64, 16_000, 8), (4, 16_000, 3), (1, 16_000, 0), (64, 500, 2), (64, 64, 0)]
)
def test_workers_keep_to_the_spare_cores_and_to_shared_memory(cores, megabytes, workers, monkeypatch, caplog):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=megabytes * 10**6))
    assert default_workers(engines.Settings(), one_device(), IMAGE_BYTES) == workers
    assert ("--shm-size" in caplog.text) == (megabytes < 1000)
