"""Whether torch can use the machine's GPUs, and whether the CUDA toolkit suits it."""

import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from engines.system import gpu_driver
from finetune.commands.doctor.finding import Finding
from finetune.commands.doctor.machine import output_of


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    gpus: list[str]
    kernel_error: str | None = None


def device(torch: TorchBuild) -> Finding:
    if torch.gpus:
        seen = ", ".join(f"{count} x {name}" for name, count in Counter(torch.gpus).items())
        if torch.kernel_error is None:
            return Finding("device", "ok", seen)
        fix = "If no other program has filled it, install a torch that was built for this GPU; "
        fix += gpu_driver.OTHER_TORCH_BUILD
        return Finding("device", "fault", f"{seen}, on which torch fails: {torch.kernel_error}", fix)
    problem = gpu_driver.find_problem(torch.version, torch.cuda)
    if problem is None and gpu_driver.is_installed():
        seen = "NVIDIA's driver is installed, but no GPU is within reach, so runs use the CPU"
        return Finding("device", "warning", seen, "Start a container with --gpus all, or ask Slurm for a GPU.")
    if problem is None:
        return Finding("device", "ok", f"{len(os.sched_getaffinity(0))} CPU cores, and no GPU")
    if gpu_driver.gpus_are_hidden():
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        seen = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides the GPUs, so runs use the CPU"
        return Finding("device", "warning", seen, "unset CUDA_VISIBLE_DEVICES")
    return Finding("device", "fault", f"there is a GPU, but {problem.cause}", problem.fix)


def toolkit(torch: TorchBuild) -> Finding:
    """Found as torch's builder of extensions finds it."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = str(Path(home, "bin", "nvcc")) if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version") or "")
    if torch.cuda is None or (release is None and not torch.gpus):
        return Finding("CUDA toolkit", "ok", "not needed without a GPU")
    if release and _major(release[1]) == _major(torch.cuda):
        return Finding("CUDA toolkit", "ok", f"{release[1]}, and torch was built for {torch.cuda}")
    seen = f"{nvcc} is {release[1]}, but torch was built for {torch.cuda}" if release else f"{nvcc} does not run"
    fix = f"Install a CUDA {_major(torch.cuda)} toolkit, and set CUDA_HOME to its folder."
    needs = "The jobs compile nothing, but DeepSpeed could not build its own operators, nor pip FlashAttention."
    return Finding("CUDA toolkit", "warning", f"{seen}. {needs}", fix)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
