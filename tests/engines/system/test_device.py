"""Which device a process takes. The driver, and what torch says of GPUs, are stand-ins."""

import os

import pytest
import torch

import engines
from engines.config import precision
from engines.distributed import world
from engines.distributed.mesh import Mesh
from engines.system import device, gpu_driver
from finetune import cli
from tests.support import tiny
from tests.support.runs import train_here

OLD_DRIVER = "echo CUDA Version: 12.4"
GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine on which a torch for CUDA 13 finds no GPU. Files are named from its root."""

    def make(smi=None, files=()):
        for name in files:
            (tmp_path / name).touch()
        if smi is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setattr(os, "environ", os.environ.copy() | {"PATH": str(tmp_path)})
    for name in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR"):
        os.environ.pop(name, None)
    monkeypatch.setattr(gpu_driver, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(gpu_driver, "_KERNEL_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    device._refuse_unusable_gpu.cache_clear()
    yield make
    device._refuse_unusable_gpu.cache_clear()


@pytest.mark.parametrize(
    ("smi", "files", "cause"),
    [
        (OLD_DRIVER, (), "the driver goes up to CUDA 12.4, and torch was built for 13.0. Upgrade the driver"),
        ("exit 18", ["nvidia0"], "its driver does not answer"),
        (None, ["nvidia3"], "its driver does not answer"),
        ("echo CUDA Version: 13.1", (), "Check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_torch_does_not_find_stops_the_run(smi, files, cause, machine, tmp_path):
    machine(smi, files)
    with pytest.raises(engines.TrainingFailed, match=f'{cause}.* set CUDA_VISIBLE_DEVICES=""'):
        train_here(tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", [["plan"], ["generate", "--prompt", "Hello"]])
def test_it_stops_other_commands_too(command, machine, tmp_path, capsys):
    machine(OLD_DRIVER)
    model = tiny.save_causal_lm(tmp_path / "model")
    assert cli.main([*command, "--model_name_or_path", str(model)]) == 1
    assert "error: this machine has a GPU, but the driver goes up to CUDA 12.4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "variables",
    [
        *({"CUDA_VISIBLE_DEVICES": value} for value in ("", "-1", "NoDevFiles")),
        {"CUDA_VISIBLE_DEVICES": "0", "DS_ACCELERATOR": "cpu"},
        {"ACCELERATE_USE_CPU": "True"},
    ],
)
def test_the_cpu_can_be_asked_for(variables, machine, caplog):
    machine(OLD_DRIVER)
    os.environ.update(variables)
    assert (world.one_device().device.type, caplog.text) == ("cpu", "")


@pytest.mark.parametrize(("smi", "files"), [(None, ["version"]), ("exit 6", ["version", "nvidiactl"])])
def test_a_container_that_was_given_no_gpu_takes_the_cpu_and_says_so_once(smi, files, machine, caplog):
    machine(smi, files)
    assert [world.one_device().device.type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("--gpus all") == 1


def test_a_gpu_that_torch_lists_and_cannot_use_stops_the_run(machine, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(engines.TrainingFailed, match=r"cuda:0: .* no kernel image .* built for this GPU"):
        world.one_device()


def test_accelerates_cpu_flag_holds_for_deepspeed_too(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    os.environ["ACCELERATE_USE_CPU"] = "True"
    assert (world.one_device().device.type, os.environ["DS_ACCELERATOR"]) == ("cpu", "cpu")


def test_more_ranks_are_not_advised_on_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(engines.UsageError, match="Each rank needs a GPU of its own, and this process sees 1"):
        Mesh.of(engines.Settings(tensor_parallel_size=2), world.World(GPU))


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("callers", ["tf32", "ieee"])
def test_convolutions_use_tf32_only_if_it_is_asked_for(tf32, callers, request):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    convolutions.fp32_precision = callers
    with precision.matmul_precision(engines.Settings(tf32=tf32), GPU):
        assert (convolutions.fp32_precision == "tf32", torch.backends.cudnn.allow_tf32) == (tf32, tf32)
    assert convolutions.fp32_precision == callers
