"""`finetune doctor` finds each problem and gives its fix. Small scripts stand in for NVIDIA's tools."""

import re
import sys

import pytest

from finetune.commands.doctor import device, libraries, machine
from finetune.commands.doctor.device import TorchBuild
from tests.support.clm_job import launch, tool


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        ("raise ImportError('undefined symbol: x')", "ImportError: undefined symbol: x"),
        ("import os; os.kill(os.getpid(), 9)", "it crashed with SIGKILL"),
    ],
)
def test_a_torch_that_does_not_load_is_a_fault_and_no_traceback(code, seen, tmp_path):
    for name in ("torch", "torchvision", "transformers", "accelerate", "deepspeed", "datasets", "peft", "timm"):
        (tmp_path / f"{name}.py").write_text(code)
    status, output = launch(sys.executable, "-m", "finetune.cli", "doctor", env={"PYTHONPATH": str(tmp_path)})
    assert status == 1
    assert re.search(rf"error +torch +does not load: {seen}\n +Fix: ", output)
    assert "Traceback" not in output


def test_each_unmet_requirement_gets_its_command(tmp_path, monkeypatch):
    (tmp_path / "app-1.dist-info").mkdir()
    needs = ["torch<1", "numpy", "absent-package", 'other; extra == "dev"']
    (tmp_path / "app-1.dist-info/METADATA").write_text("Name: app\n" + "".join(f"Requires-Dist: {n}\n" for n in needs))
    monkeypatch.syspath_prepend(tmp_path)
    assert [found.fix for found in libraries.versions("app")] == [
        'pip install "torch<1"',
        'pip install "absent-package"',
    ]


@pytest.mark.parametrize(
    ("smi", "torch", "verdict", "words"),
    [
        (None, TorchBuild("2", "13.0", []), "ok", "no GPU"),
        ("exit 18", TorchBuild("2", "13.0", []), "warning", "--gpus all"),
        ("echo CUDA Version: 13.0", TorchBuild("2", None, []), "error", "built without CUDA"),
        ("echo CUDA Version: 12.4", TorchBuild("2", "13.0", []), "error", "a torch for CUDA 12"),
        ("", TorchBuild("2", "13.0", ["V100"], "no kernel image"), "error", "built for this GPU"),
        ("", TorchBuild("2", "13.0", ["A100"] * 8), "ok", "8 x A100"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(smi, torch, verdict, words, tmp_path, monkeypatch):
    if smi is not None:
        tool(tmp_path, "nvidia-smi", smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = device.device(torch)
    assert found.status == verdict
    assert words in found.detail + found.fix


@pytest.mark.parametrize(("release", "verdict"), [("12.1", "ok"), ("11.8", "warning"), ("", "warning")])
def test_the_toolkit_must_be_of_torchs_major_version(release, verdict, tmp_path, monkeypatch):
    tool(tmp_path / "bin", "nvcc", f"echo Cuda compilation tools, release {release}, V")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    found = device.toolkit(TorchBuild("2", "12.8", ["A100"]))
    assert (found.status, "CUDA 12 toolkit" in found.fix) == (verdict, verdict != "ok")


def test_a_disk_that_cannot_be_written_and_missing_shared_memory(tmp_path):
    (tmp_path / "file").touch()
    assert machine.disk("disk", tmp_path / "file/runs", "--output_dir").status == "error"
    assert "--shm-size" in machine.shared_memory(tmp_path / "absent").fix
