"""Selects the device of a process. A GPU that torch cannot use is an error, not a reason to fall back to the CPU."""

import functools
import logging
import os

import torch

from engines.errors import TrainingFailed
from engines.system import gpu_driver

logger = logging.getLogger(__name__)

# The deepspeed launcher overwrites CUDA_VISIBLE_DEVICES for its ranks.
_CPU_ADVICE = 'To run on the CPU, set CUDA_VISIBLE_DEVICES="", or pass --use_cpu to a job that `deepspeed` launches.'


def uses_gpu() -> bool:
    """Return False only if the process was given no GPU, or the CPU was asked for."""
    if _accelerate_asks_for_cpu():
        return False
    if torch.cuda.is_available():
        return True
    if not gpu_driver.gpus_are_hidden() and os.environ.get("DS_ACCELERATOR") != "cpu":
        _refuse_unusable_gpu()
    return False


def select_device(local_rank: int) -> torch.device:
    """Return this rank's device. A GPU is made the current device, and checked."""
    if _accelerate_asks_for_cpu():
        # DeepSpeed chooses a device of its own when it is imported, and does not read accelerate's variable.
        os.environ["DS_ACCELERATOR"] = "cpu"
    if not uses_gpu():
        return torch.device("cpu")
    # Slurm can bind one GPU to each task, which then sees it as device 0.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
        # torch also lists a GPU that it has no kernels for.
        torch.ones(1, device=device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise TrainingFailed(
            f"torch {torch.__version__} cannot use {device}: {cause}. If no other program holds it, install a torch "
            f"that was built for this GPU and its driver; {gpu_driver.OTHER_TORCH_BUILD} {_CPU_ADVICE}"
        ) from error
    return device


def gpu_id(device: torch.device) -> str | None:
    """Return the GPU's UUID, which unlike its index is the same in every process, or None for a CPU."""
    if device.type != "cuda":
        return None
    return str(torch.cuda.get_device_properties(device).uuid)


def _accelerate_asks_for_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


@functools.cache
def _refuse_unusable_gpu() -> None:
    """Raise if there is a GPU that torch cannot use. It is cached so that a process warns only once."""
    if problem := gpu_driver.find_problem(torch.__version__, torch.version.cuda):
        raise TrainingFailed(f"this machine has a GPU, but {problem.cause}. {problem.fix} {_CPU_ADVICE}")
    if gpu_driver.is_installed():
        logger.warning(
            "NVIDIA's driver is installed, but this process was given no GPU, so it runs on the CPU. Start a "
            "container with --gpus all, or ask Slurm for --gpus-per-node."
        )
