"""Each side keeps its half of a checkpoint, and a run goes on from the newest step that both have."""

import functools
import os
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from tests.support.hosts import ADDRESSES, free_port
from tests.support.ranks import run_command
from tests.support.runs import history, saved_steps, status
from tests.support.sides import AUTO, DROPOUT, Setup, ended, wait_for

RUN = ["--max_steps", 8, "--save_steps", 2, "--learning_rate", 0.01, "--warmup_steps", 2, "--split_layer", 1, *AUTO]
QUICK = ["--link_timeout", 3]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    setup = Setup.of(tmp_path_factory.mktemp("split"), **DROPOUT)
    setup.run("unbroken", *RUN)
    return setup


@pytest.fixture
def setup(unbroken, tmp_path):
    return Setup(shutil.copytree(unbroken.folder, tmp_path / "copy"))


def assert_as_unbroken(setup, name):
    folders = [setup.folder / name, setup.folder / "unbroken"]
    assert history(folders[0]) == history(folders[1])
    torch.testing.assert_close(*(load_file(folder / "cut_model.safetensors") for folder in folders), atol=0, rtol=0)


def assert_made_of_halves(setup, name, step):
    halves = (load_file(setup.folder / f"{name}{side}/checkpoint-{step}/half.safetensors") for side in ("", "-cloud"))
    torch.testing.assert_close(load_file(setup.folder / name / "cut_model.safetensors"), next(halves) | next(halves))


def signalled_in_update(count, number):
    """This side sends itself a signal in the middle of a step."""
    from engines.backends.autocast import AutocastBackend

    step, calls = AutocastBackend._step, iter(range(1, 100))

    def signalling(*arguments):
        if next(calls) == count:
            os.kill(os.getpid(), number)
        return step(*arguments)

    AutocastBackend._step = signalling


def on_side(side, function, *arguments):
    return [functools.partial(function, *arguments) if number == side else None for number in range(2)]


def test_each_side_stores_only_its_own_part(unbroken):
    edge, cloud = (
        load_file(unbroken.folder / f"unbroken{side}/checkpoint-8/half.safetensors") for side in ("", "-cloud")
    )
    assert all(name.startswith(("bert.embeddings", "bert.encoder.layer.0.", "cut_down")) for name in edge)
    assert edge.keys().isdisjoint(cloud)
    torch.testing.assert_close(edge | cloud, load_file(unbroken.folder / "unbroken/cut_model.safetensors"))


@pytest.mark.parametrize("side", [0, 1], ids=["edge", "cloud"])
def test_when_a_side_is_killed_the_other_says_so_and_both_resume(side, setup):
    statuses = [None if number == side else 1 for number in range(2)]
    before = on_side(side, signalled_in_update, 5, signal.SIGKILL)
    outputs = setup.run("run", *RUN, *QUICK, cloud=QUICK, before=before, statuses=statuses)
    assert f"error: lost the {('edge', 'cloud')[side]}" in outputs[1 - side]
    assert all("checkpoint-4" in output for output in setup.run("run", *RUN))
    assert_as_unbroken(setup, "run")


@pytest.mark.parametrize("side", [0, 1], ids=["edge", "cloud"])
def test_a_signal_to_either_side_saves_and_stops_both(side, setup):
    setup.run("run", *RUN, before=on_side(side, signalled_in_update, 3 - side, signal.SIGTERM), statuses=(143, 143))
    for name in ("run", "run-cloud"):
        assert (status(setup.folder / name), saved_steps(setup.folder / name)) == ("stopped", [2, 3])
    setup.run("run", *RUN)
    assert_as_unbroken(setup, "run")


def test_when_the_link_is_lost_both_sides_exit_and_then_resume(setup, hosts):
    long, before = [*RUN, "--max_steps", 10**5], [functools.partial(hosts.enter, side) for side in range(2)]
    with setup.started("run", *long, *QUICK, cloud=QUICK, before=before, address=ADDRESSES[1]) as sides:
        wait_for(setup.folder / "run/checkpoint-2")
        hosts.unplug()
        for output in ended(sides, (1, 1)):
            assert "it has sent no heartbeat for 3 s" in output
    step = saved_steps(setup.folder / "run")[-1]
    outputs = setup.run("run", *long, before=on_side(0, signalled_in_update, 1, signal.SIGTERM), statuses=(143, 143))
    assert all(f"checkpoint-{step}" in output.partition("Resuming from")[2] for output in outputs)


def test_the_newest_step_that_both_sides_have_complete_is_resumed(setup):
    edge, cloud = (
        shutil.copytree(setup.folder / f"unbroken{side}", setup.folder / f"run{side}") for side in ("", "-cloud")
    )
    (edge / "run.json").unlink()
    shutil.rmtree(edge / "checkpoint-8")
    shutil.rmtree(cloud / "checkpoint-6")
    (cloud / "checkpoint-4/half.safetensors").write_bytes(b"torn")
    output, _ = setup.run("run", *RUN, "--save_total_limit", 2)
    assert "the cloud has no" in output
    assert "the cloud's half is damaged" in output
    assert "checkpoint-2, step 2" in output
    assert_as_unbroken(setup, "run")
    assert saved_steps(edge) == saved_steps(cloud) == [6, 8]


def test_a_run_is_not_resumed_with_a_stranger_nor_started_afresh(setup):
    setup.run("other", *RUN, "--max_steps", 2, "--seed", 1)
    for name in ("unbroken", "other"):
        (setup.folder / name / "run.json").unlink()
    cloud = ["--output_dir", setup.folder / "unbroken-cloud"]
    assert "is of another run" in setup.run("other", *RUN, "--seed", 1, cloud=cloud, statuses=(2, 1))[0]
    for flags in ([], AUTO):
        assert "holds another run" in setup.run("new", *flags, cloud=cloud, statuses=(2, 2))[0]
    assert "split_rank was 8 and is now 4" in setup.run("unbroken", *RUN, "--split_rank", 4, statuses=(2, 1))[0]
    assert saved_steps(setup.folder / "unbroken-cloud") == [2, 4, 6, 8]
    for command in (
        ["classify", *setup.job, *AUTO, "--output_dir", setup.folder / "unbroken"],
        ["predict", setup.folder / "unbroken/checkpoint-4", setup.folder / "validation.csv"],
        ["export", setup.folder / "unbroken/checkpoint-4", "--output_dir", setup.folder / "exported"],
    ):
        statuses, output = run_command(1, *command)
        assert statuses == [2]
        assert "only the edge's half of a split run" in output


def test_a_finished_run_and_a_branch_are_answered_with_no_cloud(setup):
    edge = [
        "split",
        "--role",
        "edge",
        "--cloud_address",
        f"127.0.0.1:{free_port()}",
        "--ddp_timeout",
        1,
        *setup.job,
        *RUN,
    ]
    statuses, output = run_command(1, *edge, "--output_dir", setup.folder / "unbroken")
    assert (statuses, "there is nothing to do" in output) == ([0], True)
    branch = [
        "--output_dir",
        setup.folder / "branch",
        "--resume_from_checkpoint",
        setup.folder / "unbroken/checkpoint-2",
    ]
    statuses, output = run_command(1, *edge, *branch)
    assert (statuses, "copy the folder of each side" in output) == ([2], True)


def test_a_stopped_run_can_be_ended_where_it_is(setup):
    (setup.folder / "unbroken/run.json").unlink()
    early = ["--resume_from_checkpoint", setup.folder / "unbroken/checkpoint-4", "--resume_with_changes"]
    setup.run("unbroken", *RUN, *early, "--max_steps", 4)
    assert_made_of_halves(setup, "unbroken", 4)


def slow_to_update():
    from engines.backends.autocast import AutocastBackend

    step = AutocastBackend._step
    AutocastBackend._step = lambda *arguments: time.sleep(3) or step(*arguments)


def test_a_side_that_is_only_slow_is_waited_for_whatever_its_own_time_out(setup):
    timing = {"cloud": ["--link_timeout", 2], "before": (slow_to_update, None)}
    setup.run("run", "--max_steps", 1, "--link_timeout", 100, **timing)


def test_the_best_model_is_taken_from_both_sides_and_rebuilt_from_them(setup):
    worst = ["--load_best_model_at_end", "--greater_is_better", "--eval_steps", 2]
    setup.run("run", *RUN, *worst)
    scores = {line["step"]: line["eval_loss"] for line in history(setup.folder / "run") if "eval_loss" in line}
    step = max(scores, key=scores.get)
    assert step < 8
    assert_made_of_halves(setup, "run", step)

    (setup.folder / "run/cut_model.safetensors").unlink()
    kept = saved_steps(setup.folder / "run-cloud")
    assert f"Rebuilding it from checkpoint-{step}" in setup.run("run", *RUN, *worst)[0]
    assert_made_of_halves(setup, "run", step)
    assert saved_steps(setup.folder / "run-cloud") == kept
