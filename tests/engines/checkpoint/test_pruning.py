"""Which checkpoints a new one supersedes, and how many manifests it takes to tell."""

import os
from unittest import mock

import pytest
import torch

from engines.checkpoint.pruning import Pruner
from engines.distributed.world import World
from engines.storage.manifest import Manifest
from engines.storage.run_folder import RunFolder


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path, World(torch.device("cpu")))


def save(run, pruner, step, *, with_optimizer=True):
    """Gives the steps that are superseded, and leaves them in place."""
    run.checkpoint(step).mkdir()
    progress, optimizer = {"step": step, "skipped_in_a_row": 0}, {"class": "SGD"} if with_optimizer else None
    Manifest(progress, {}, {}, "one device", "fp32", {}, False, None, optimizer, {}, {}).write(run.checkpoint(step))
    return pruner.superseded(step, None)


def test_a_save_parses_only_its_own_manifest(run):
    pruner = Pruner(run, None)
    with mock.patch.object(Manifest, "read", wraps=Manifest.read) as read:
        assert not any(save(run, pruner, step) for step in range(1, 6))
    assert read.call_count == 5


def test_a_checkpoint_that_rots_unseen_is_no_reason_to_remove_the_last_that_can_be_resumed(run):
    pruner = Pruner(run, 1)
    assert [save(run, pruner, step) for step in (1, 2)] == [[], [1]]
    path = run.checkpoint(2) / "checkpoint.json"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"SGD", b"SGE"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert save(run, pruner, 3, with_optimizer=False) == [2]


def test_a_damaged_checkpoint_does_not_count_towards_the_limit_and_goes_in_its_turn(run):
    pruner = Pruner(run, 2)
    assert [save(run, pruner, step) for step in (1, 2)] == [[], []]
    os.truncate(run.checkpoint(2) / "checkpoint.json", 10)
    assert [save(run, pruner, step) for step in (3, 4, 5)] == [[], [1], [1, 2, 3]]
