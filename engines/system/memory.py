"""The memory of a device: how much there is, the most that was used, and returning what was freed."""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch


class MemoryInfo(NamedTuple):
    """In bytes."""

    total: int
    free: int


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps its memory accounting."""

    hierarchy: str
    limit: str
    usage: str
    stat_prefix: str
    """The prefix of the hierarchical totals in memory.stat."""


_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By the controllers that a line of /proc/self/cgroup lists: none for cgroups v2, and "memory" for v1.
_CGROUP_FILES = {
    "": _CgroupFiles("", "memory.max", "memory.current", ""),
    "memory": _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def memory_info(device: torch.device) -> MemoryInfo:
    """Return the device's total and free memory. For the CPU, these respect a container's or a Slurm job's limit."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return MemoryInfo(total, free)
    machine = psutil.virtual_memory()
    limits = [MemoryInfo(machine.total, machine.available), *_cgroup_limits()]
    return MemoryInfo(min(limit.total for limit in limits), min(limit.free for limit in limits))


def peak_memory_bytes(device: torch.device) -> int:
    """Return the peak of this process's allocated GPU memory, or on a CPU of its resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would count the launcher's peak too, which a process inherits.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def trim_heap() -> None:
    """Return freed host memory to the system. glibc would keep it, up to about a quarter of the model's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_limits() -> list[MemoryInfo]:
    """Return the limits of this process's cgroups and their ancestors, which psutil does not take into account."""
    if not _MEMBERSHIP.exists():
        return []
    limits = []
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        files = _CGROUP_FILES[controllers]
        for group in (Path(name), *Path(name).parents):
            # A group may not be visible in this container, and its limit may be "max".
            with suppress(OSError, ValueError, KeyError):
                limits.append(_read_cgroup(_CGROUPS / files.hierarchy / group.relative_to("/"), files))
    return limits


def _read_cgroup(folder: Path, files: _CgroupFiles) -> MemoryInfo:
    """Read one cgroup's limit. The page cache counts as free, since the kernel can reclaim it."""
    total = int((folder / files.limit).read_text())
    used = int((folder / files.usage).read_text())
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    page_cache = sum(int(stats[f"{files.stat_prefix}{kind}_file"]) for kind in ("active", "inactive"))
    return MemoryInfo(total, total - used + page_cache)
