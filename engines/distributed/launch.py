"""What the launcher passed to this process: its rank, the rendezvous address, and the user's launcher options."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from engines.errors import UsageError

_LAUNCHERS_THAT_SET_THREADS = ("ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0


def rank_info() -> RankInfo:
    """Return this process's rank, as set by deepspeed, torchrun, accelerate, srun or mpirun."""
    for names in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        # A batch script has SLURM_NTASKS too, but only a task that srun started has SLURM_STEP_NUM_TASKS.
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if names[0] in os.environ and names[1] in os.environ:
            return RankInfo(*(int(os.environ.get(name, "0")) for name in names))
    return RankInfo()


def launched_rank() -> int:
    return rank_info().rank


def rendezvous_environment(info: RankInfo) -> dict[str, str]:
    """Return the variables through which torch.distributed, DeepSpeed and accelerate find the other ranks."""
    variables = {"RANK": str(info.rank), "WORLD_SIZE": str(info.size), "LOCAL_RANK": str(info.local_rank)}
    if "MASTER_ADDR" not in os.environ:
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise UsageError(f"{info.size} ranks were launched with no MASTER_ADDR. Set it to rank 0's host name.")
        variables["MASTER_ADDR"] = _first_host(os.environ["SLURM_STEP_NODELIST"])
    if "MASTER_PORT" not in os.environ:
        # Two Slurm jobs can share a machine, so each takes its own port, below the range that the kernel hands out.
        variables["MASTER_PORT"] = str(20000 + int(os.environ.get("SLURM_JOB_ID", "9500")) % 10000)
    return variables


def _first_host(hostlist: str) -> str:
    """Return `gpu07` for Slurm's `gpu[07-09,12],login1`. Most containers have no `scontrol` to expand the list."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hostlist).partition(",")[0]


def threads_per_rank(local_ranks: int) -> int | None:
    """Return this rank's share of the machine's cores, or None if the user has set OMP_NUM_THREADS.

    By default, every rank under `deepspeed` takes all the cores, and every rank under torchrun or accelerate one.
    """
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen is not None and not (chosen == "1" and _launcher_chose_threads()):
        return None
    allowed = len(os.sched_getaffinity(0))
    logical = psutil.cpu_count() or allowed
    cores = psutil.cpu_count(logical=False) or logical
    is_pinned = allowed * local_ranks <= logical
    return max(1, min(cores // local_ranks, allowed if is_pinned else allowed // local_ranks))


def _launcher_chose_threads() -> bool:
    """Return whether the launcher set OMP_NUM_THREADS. If the user did, it is in the parent's initial environment."""
    if not any(name in os.environ for name in _LAUNCHERS_THAT_SET_THREADS):
        return False
    try:
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


def asked_of_accelerate(name: str) -> Any:
    """Return the value that the user gave an option of `accelerate launch`, as a flag or in its YAML file, or None.

    accelerate does not pass on `num_processes`, and passes on its own defaults as if they had been chosen.
    """
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None
    try:
        argv = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    if "launch" not in argv[:3] or not any(Path(word).name == "accelerate" for word in argv[:2]):
        return None
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    asked, _ = launch_command_parser().parse_known_args(argv[argv.index("launch") + 1 :])
    if getattr(asked, name) is None and Path(asked.config_file or default_config_file).is_file():
        asked = load_config_from_file(asked.config_file)
    return getattr(asked, name)


def launch_command() -> list[str]:
    """Return the command that the user typed: the launcher's if it runs on this machine, else this process's."""
    try:
        for ancestor in psutil.Process().parents()[:2]:
            argv = ancestor.cmdline()
            if len(argv) > 1 and Path(argv[1]).name in ("deepspeed", "ds", "torchrun", "accelerate"):
                return argv[1:]
    except psutil.Error:
        return sys.orig_argv
    return sys.orig_argv
