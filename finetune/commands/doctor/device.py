"""Whether torch can use the machine's GPUs, and whether the CUDA toolkit suits it."""

import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from engines.system import gpu_driver
from finetune.commands.doctor.machine import output_of
from finetune.commands.doctor.result import CheckResult


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    gpus: list[str]
    kernel_error: str | None = None


def device(torch: TorchBuild) -> CheckResult:
    if torch.gpus:
        detail = ", ".join(f"{count} x {name}" for name, count in Counter(torch.gpus).items())
        if torch.kernel_error is None:
            return CheckResult("device", "ok", detail)
        fix = "If no other program has filled its memory, install a torch that was built for this GPU; "
        fix += gpu_driver.OTHER_TORCH_BUILD
        return CheckResult("device", "error", f"{detail}, on which torch fails: {torch.kernel_error}", fix)
    problem = gpu_driver.find_problem(torch.version, torch.cuda)
    if problem is None and gpu_driver.is_installed():
        detail = "NVIDIA's driver is installed, but no GPU is visible, so runs use the CPU"
        return CheckResult("device", "warning", detail, "Start a container with --gpus all, or ask Slurm for a GPU.")
    if problem is None:
        return CheckResult("device", "ok", f"{len(os.sched_getaffinity(0))} CPU cores, and no GPU")
    if gpu_driver.gpus_are_hidden():
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        detail = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides the GPUs, so runs use the CPU"
        return CheckResult("device", "warning", detail, "unset CUDA_VISIBLE_DEVICES")
    return CheckResult("device", "error", f"there is a GPU, but {problem.cause}", problem.fix)


def toolkit(torch: TorchBuild) -> CheckResult:
    """Check the toolkit that torch's extension builder would find."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = str(Path(home, "bin", "nvcc")) if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version") or "")
    if torch.cuda is None or (release is None and not torch.gpus):
        return CheckResult("CUDA toolkit", "ok", "not needed without a GPU")
    if release and _major(release[1]) == _major(torch.cuda):
        return CheckResult("CUDA toolkit", "ok", f"{release[1]}, and torch was built for {torch.cuda}")
    detail = f"{nvcc} is {release[1]}, but torch was built for {torch.cuda}" if release else f"{nvcc} does not run"
    fix = f"Install a CUDA {_major(torch.cuda)} toolkit, and set CUDA_HOME to its folder."
    needs = "The jobs compile nothing, but DeepSpeed could not build its own operators, nor pip FlashAttention."
    return CheckResult("CUDA toolkit", "warning", f"{detail}. {needs}", fix)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
