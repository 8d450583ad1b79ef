"""How much memory there is, and how much of it has been used."""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch


def trim_heap() -> None:
    """glibc keeps the holes that freed tensors leave in its heap, and they would add up to a quarter of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# A hierarchy's folder, its files of the limit and of the use, and the prefix of its totals in memory.stat.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class MemoryInfo(NamedTuple):
    total: int
    free: int


def memory_info(device: torch.device) -> MemoryInfo:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return MemoryInfo(total, free)
    machine = psutil.virtual_memory()
    rooms = [MemoryInfo(machine.total, machine.available), *_control_groups()]
    return MemoryInfo(min(room.total for room in rooms), min(room.free for room in rooms))


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would count the launcher's peak too, which a process inherits.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def _control_groups() -> list[MemoryInfo]:
    """The limits of a container or of a Slurm job, which the machine's own figures do not show."""
    rooms = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        hierarchy, limit, use, prefix = _VERSIONS[controllers]
        for group in (Path(name), *Path(name).parents):
            folder = _CGROUPS / hierarchy / group.relative_to("/")
            # A group may be out of this container's sight, and its limit may be "max".
            with suppress(OSError, ValueError, KeyError):
                total, used = (int((folder / file).read_text()) for file in (limit, use))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                rooms.append(MemoryInfo(total, total - used + cached))
    return rooms
