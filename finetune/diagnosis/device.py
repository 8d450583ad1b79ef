"""Whether torch can use the machine's GPUs, and whether the CUDA toolkit suits it."""

import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from finetune.diagnosis.finding import Finding
from finetune.diagnosis.machine import output_of

_OTHER_BUILD = "pytorch.org's install page gives the command."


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
        fix = f"If no other program has filled it, install a torch that was built for this GPU; {_OTHER_BUILD}"
        return Finding("device", "fault", f"{seen}, on which torch fails: {torch.kernel_error}", fix)
    driver = output_of("nvidia-smi")
    if driver is None and shutil.which("nvidia-smi"):
        fix = "Restart the machine if the driver was just upgraded. Start a container with --gpus all."
        return Finding("device", "warning", "nvidia-smi fails, so any GPU is out of reach and runs use the CPU", fix)
    if driver is None:
        return Finding("device", "ok", f"{len(os.sched_getaffinity(0))} CPU cores, and no GPU")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        seen = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides the GPUs, so runs use the CPU"
        return Finding("device", "warning", seen, "unset CUDA_VISIBLE_DEVICES")
    if torch.cuda is None:
        seen = f"there is a GPU, but torch {torch.version} was built without CUDA"
        return Finding("device", "fault", seen, f"Install a CUDA build of torch and torchvision; {_OTHER_BUILD}")
    newest = re.search(r"CUDA (?:UMD )?Version: (\d+\.\d+)", driver)
    if newest and _major(newest[1]) < _major(torch.cuda):
        seen = f"the driver goes up to CUDA {newest[1]}, but torch was built for {torch.cuda}"
        fix = f"Upgrade the driver, or install a torch for CUDA {_major(newest[1])}; {_OTHER_BUILD}"
        return Finding("device", "fault", seen, fix)
    fix = 'Check CUDA_VISIBLE_DEVICES. `python -c "import torch; torch.cuda.init()"` gives the cause.'
    return Finding("device", "fault", "the driver answers, but torch finds no GPU", fix)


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
