"""Asks NVIDIA's driver why torch finds no GPU. This module does not import torch, which may be what is broken."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

OTHER_TORCH_BUILD = "pytorch.org's install page gives the command."

_DEVICE_FILES = Path("/dev")
_KERNEL_DRIVER = Path("/proc/driver/nvidia/version")
_SMI_SECONDS = 60


class GpuProblem(NamedTuple):
    cause: str
    fix: str


def gpus_are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES hides every GPU.

    CUDA stops reading the list at the first entry that is not a GPU's index or UUID, such as -1 or Slurm's NoDevFiles.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)


def is_installed() -> bool:
    """Return whether the machine has the driver.

    A container or Slurm job that was given no GPU still sees it in /proc.
    """
    return _KERNEL_DRIVER.exists() or shutil.which("nvidia-smi") is not None


def find_problem(torch_version: str, torch_cuda: str | None) -> GpuProblem | None:
    """Return why torch finds no GPU, or None if this process was given none."""
    report = _nvidia_smi()
    if report is None and not _has_device_file():
        return None
    if torch_cuda is None:
        return GpuProblem(
            f"torch {torch_version} was built without CUDA",
            f"Install a CUDA build of torch and torchvision; {OTHER_TORCH_BUILD}",
        )
    if report is None:
        return GpuProblem(
            "its driver does not answer (nvidia-smi fails or is missing)",
            "Restart the machine if the driver was just upgraded. Start a container with --gpus all.",
        )
    newest = re.search(r"CUDA (?:UMD )?Version: ((\d+)\.\d+)", report)
    if newest and int(newest[2]) < int(torch_cuda.partition(".")[0]):
        return GpuProblem(
            f"the driver goes up to CUDA {newest[1]}, and torch was built for {torch_cuda}",
            f"Upgrade the driver, or install a torch for CUDA {newest[2]}; {OTHER_TORCH_BUILD}",
        )
    return GpuProblem(
        "torch finds none, although the driver answers",
        'Check CUDA_VISIBLE_DEVICES. `python -c "import torch; torch.cuda.init()"` gives the cause.',
    )


def _nvidia_smi() -> str | None:
    """Return the output of nvidia-smi, or None if it is missing, hangs or fails, as it does if there is no GPU."""
    try:
        return subprocess.run(
            ["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=_SMI_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _has_device_file() -> bool:
    """Return whether a GPU's device file can be opened. Slurm leaves other jobs' in /dev, but forbids opening them."""
    for path in _DEVICE_FILES.glob("nvidia[0-9]*"):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except OSError:
            continue
        return True
    return False
