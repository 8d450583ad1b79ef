"""The devices that a plan is for: this machine's, or ones that the user describes."""

import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from engines.config.precision import has_bf16
from engines.errors import UsageError
from engines.system import memory
from engines.system.device import uses_gpu
from finetune.commands.plan.flags import PlanOptions

_GPUS_PER_MACHINE = 8
# What is assumed of a machine whose GPUs alone are described: a multiple of their memory, and the least in all.
_HOST_PER_GPU_BYTE, _SMALLEST_HOST = 2, 32 * 10**9
_UNITS = {"mb": 1e6, "mib": 2**20, "gb": 1e9, "gib": 2**30, "tb": 1e12, "tib": 2**40, "m": 1e6, "g": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    devices: int
    machines: int
    device_memory: int
    """On a CPU, a rank's share of its machine's memory."""
    host_memory: int
    disk_space: int | None
    """The free bytes for the output folder, if they are known."""
    has_bf16: bool
    name: str
    is_host_assumed: bool = False

    @classmethod
    def of(cls, options: PlanOptions, output_dir: str | None = None) -> Self:
        kind = options.device_type or ("cuda" if options.device_memory or uses_gpu() else "cpu")
        host = _size(options.host_memory, "--host_memory")
        disk = _size(options.disk_space, "--disk_space")
        if disk is None and options.device_memory is None:
            disk = _free_disk(Path(output_dir or "checkpoints"))
        if kind == "cpu":
            return cls._of_cpus(options, disk, host or memory.memory_info(torch.device("cpu")).total)
        gpu_memory, device = _size(options.device_memory, "--device_memory"), torch.device("cuda")
        if gpu_memory is not None:
            devices = options.devices or 1
            machines = options.machines or math.ceil(devices / _GPUS_PER_MACHINE)
            assumed = max(_HOST_PER_GPU_BYTE * gpu_memory * devices // machines, _SMALLEST_HOST)
            return cls(device, devices, machines, gpu_memory, host or assumed, disk, True, "GPU", host is None)
        if not uses_gpu():
            raise UsageError("this machine has no GPU. Describe one with --device_memory, such as 80GB.")
        local_gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        smallest = min(local_gpus, key=lambda gpu: gpu.total_memory)
        devices = options.devices or len(local_gpus) * (options.machines or 1)
        machines = options.machines or math.ceil(devices / len(local_gpus))
        host = host or memory.memory_info(torch.device("cpu")).total
        return cls(device, devices, machines, smallest.total_memory, host, disk, has_bf16(device), smallest.name)

    @classmethod
    def _of_cpus(cls, options: PlanOptions, disk: int | None, host: int) -> Self:
        if options.device_memory:
            raise UsageError("CPU ranks share their machine's memory. Pass --host_memory in place of --device_memory.")
        device, machines = torch.device("cpu"), options.machines or 1
        ranks = options.devices or machines
        return cls(device, ranks, machines, host * machines // ranks, host, disk, has_bf16(device), "CPU rank")

    def __post_init__(self) -> None:
        if self.devices % self.machines:
            raise UsageError(
                f"{self.devices} devices do not divide evenly among {self.machines} machines. Set --machines."
            )

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def devices_per_machine(self) -> int:
        return self.devices // self.machines


def _free_disk(folder: Path) -> int:
    """The folder need not exist yet."""
    folder = folder.resolve()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _size(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", text.strip().lower())
    number, unit = (float(found[1]), found[2]) if found else (0.0, "")
    if not unit and number < 1e5:
        unit = "gb"
    if not number or unit not in _UNITS:
        raise UsageError(f"{flag} must be a size, such as 80GB or 24GiB, not {text!r}.")
    return int(number * _UNITS[unit])
