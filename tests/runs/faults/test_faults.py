"""Kills, dead ranks and full disks: nothing hangs, and nothing that was saved is lost."""

import itertools
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest
from transformers import AutoModelForCausalLM

import engines
from engines.distributed.world import one_device
from engines.storage.manifest import read_verified
from finetune.console.exits import run
from tests.support.ranks import Ranks, on_ranks
from tests.support.runs import AUTO, Signal, assert_identical, saved_steps, status, train, train_here


def wait_for(condition, ranks, seconds=120):
    """Gives False if the ranks end first."""
    deadline = time.monotonic() + seconds
    while not condition():
        if not any(process.is_alive() for process in ranks.processes):
            return False
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return True


def assert_all_complete(folder):
    for step in saved_steps(folder):
        read_verified(folder / f"checkpoint-{step}", one_device())
    if any(folder.glob("model.safetensors*")):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_a_series_of_kills_ends_with_the_weights_of_the_unbroken_run(layout, tmp_path):
    """Every other kill waits until a save is under way. The victim is one rank, or both."""
    settings = AUTO | {"max_steps": 14, "save_steps": 1, "save_total_limit": 1, "max_shard_megabytes": 0.05}
    on_ranks(2, train, layout, tmp_path / "unbroken", settings, None, "gpt2_dropout")
    folder, chance, inside_saves = tmp_path / "killed", random.Random(0), 0
    for victims, waits_for_a_save in itertools.product([[0], [1], [0, 1]], [False, True]):
        reached = max(saved_steps(folder), default=0)
        with Ranks(2, train, layout, folder, settings, None, "gpt2_dropout") as ranks:
            wait_for(lambda: max(saved_steps(folder), default=0) > reached, ranks)  # noqa: B023 - called at once
            if waits_for_a_save:
                wait_for(lambda: any(folder.glob(".incomplete-checkpoint-*/optimizer")), ranks)
            else:
                time.sleep(chance.uniform(0, 0.1))
            for victim in victims:
                ranks.processes[victim].kill()
            inside_saves += any(folder.glob(".incomplete-checkpoint-*"))
            ranks.outcomes(timeout=60)
        assert_all_complete(folder)
    assert inside_saves
    on_ranks(2, train, layout, folder, settings, None, "gpt2_dropout")
    assert_identical(folder, tmp_path / "unbroken")
    assert not any(folder.glob(".incomplete-*"))


def test_a_kill_while_the_final_model_is_written_leaves_none_or_all_of_it(tmp_path):
    settings = AUTO | {"max_shard_megabytes": 0.001}
    on_ranks(1, train, "ddp", tmp_path / "unbroken", settings)
    folder = tmp_path / "killed"
    for pattern in (".incomplete-model-*/*", "model-*.safetensors"):
        with Ranks(1, train, "ddp", folder, settings) as ranks:
            wait_for(lambda: any(folder.glob(pattern)), ranks)  # noqa: B023 - called at once
        assert_all_complete(folder)
    on_ranks(1, train, "ddp", folder, settings)
    assert_identical(folder, tmp_path / "unbroken")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3"])
def test_a_dead_rank_ends_the_other(layout, victim, tmp_path):
    with Ranks(2, train, layout, tmp_path, None, {"callbacks": [Signal(3, signal.SIGKILL, victim)]}) as ranks:
        survivor = ranks.outcomes(timeout=60)[1 - victim]
    assert isinstance(survivor, engines.TrainingFailed)
    assert "lost contact with another rank" in str(survivor)
    assert saved_steps(tmp_path) == [2]


class LostInBackward(engines.Callback):
    """Rank 1 gets a signal early in step 4's backward pass, so that rank 0 waits in a library's own collective."""

    def __init__(self, number):
        self.number = number

    def on_step(self, record, model):
        if record["step"] == 3 and os.environ["RANK"] == "1":
            model.model.norm.register_full_backward_pre_hook(lambda *_: signal.raise_signal(self.number))


def losing_a_rank(layout, folder, settings, number):
    return run(lambda _: train(layout, folder, settings, {"callbacks": [LostInBackward(number)]}), [])


def test_a_frozen_or_dead_rank_ends_the_other_in_time_with_one_message(tmp_path):
    """The cases mostly wait, so they run at once."""
    frozen, dead = (signal.SIGSTOP, "within --ddp_timeout"), (signal.SIGKILL, "failed or was killed")
    cases = [("zero1", {}, *frozen), ("zero2", {"bf16": True}, *frozen), ("zero3", {}, *dead), ("ddp", {}, *dead)]
    with ExitStack() as stack:
        started = [
            stack.enter_context(Ranks(2, losing_a_rank, layout, tmp_path / layout, own | {"ddp_timeout": 10}, number))
            for layout, own, number, _ in cases
        ]
        for (layout, _, _, cause), ranks in zip(cases, started, strict=True):
            ranks.processes[0].join(90)
            assert ranks.processes[0].exitcode == 0
            ranks.kill()
            output = ranks.output(0)
            assert (ranks.outcomes()[0], output.count("error:"), "Traceback" in output) == (1, 1, False)
            assert re.search(rf"{cause}.* resumes from \S+/{layout}/checkpoint-2\. To resume:\n.* auto\n$", output)
            assert status(tmp_path / layout) == "failed"


class FileSizeLimit(engines.Callback):
    """After the first checkpoint, the kernel lets rank 1 write no file of more than a kilobyte."""

    def on_save(self, checkpoint):
        if os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def with_a_write_error(folder):
    try:
        train("zero2", folder, None, {"callbacks": [FileSizeLimit()]})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_write_error_on_one_rank_ends_all_with_the_cause(tmp_path):
    with Ranks(2, with_a_write_error, tmp_path) as ranks:
        errors = ranks.outcomes(timeout=60)
    assert all(isinstance(error, engines.TrainingFailed) and "File too large" in str(error) for error in errors)
    assert str(errors[0]).startswith("on rank 1: could not write")
    assert (saved_steps(tmp_path), status(tmp_path)) == ([2], "failed")
    assert_all_complete(tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    """Room for two of the tiny model's checkpoints, and not for three."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=800k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_ends_all_ranks_and_the_run_goes_on_elsewhere(small_disk, tmp_path):
    with Ranks(2, train, "zero2", small_disk / "run") as ranks:
        errors = ranks.outcomes(timeout=60)
    assert all(isinstance(error, engines.TrainingFailed) and "No space left" in str(error) for error in errors)
    assert (saved_steps(small_disk / "run"), status(small_disk / "run")) == ([2, 4], "failed")
    on_ranks(2, train, "zero2", shutil.copytree(small_disk / "run", tmp_path / "moved"), AUTO)
    on_ranks(2, train, "zero2", tmp_path / "unbroken")
    assert_identical(tmp_path / "moved", tmp_path / "unbroken")


def test_a_live_job_keeps_a_second_out_and_a_killed_one_does_not(tmp_path):
    with Ranks(1, train, "ddp", tmp_path, AUTO, {"callbacks": [Signal(3, signal.SIGSTOP)]}) as first:
        assert wait_for(lambda: saved_steps(tmp_path), first)
        with pytest.raises(engines.UsageError, match=rf"in use by a live job \(process {first.processes[0].pid} on"):
            train_here(tmp_path, **AUTO)
    assert train_here(tmp_path, **AUTO)["step"] == 8


def in_a_folder_of_its_own(folder):
    own = folder / os.environ["RANK"]
    own.mkdir()
    os.chdir(own)
    train("ddp", "run")


def test_ranks_that_do_not_share_the_output_folder_are_refused_at_the_start(tmp_path):
    with Ranks(2, in_a_folder_of_its_own, tmp_path) as ranks:
        errors = ranks.outcomes()
    assert all(isinstance(error, engines.UsageError) and "all the machines share" in str(error) for error in errors)
    assert not any(tmp_path.rglob("metrics.jsonl"))
