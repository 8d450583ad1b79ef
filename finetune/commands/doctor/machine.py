"""Checks of the machine itself, which need none of the libraries."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from finetune.commands.doctor.result import CheckResult

_NOT_NEEDED = "The jobs run without it; --torch_compile needs it, as do DeepSpeed's operators in other programs."
_SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED, _MIN_DISK, _COMFORTABLE_DISK = 1e9, 1e9, 20e9
_TOOL_SECONDS = 60


def output_of(*command: str, given: str = "") -> str | None:
    """Return a program's output, or None if it is missing, fails or hangs."""
    try:
        return subprocess.run(
            command, input=given, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def compiler() -> CheckResult:
    name = os.environ.get("CXX") or "c++"
    install = "Install one (apt install g++), or set CXX to it."
    if not (version := output_of(*shlex.split(name), "--version")):
        return CheckResult("compiler", "warning", f"{name} does not run. {_NOT_NEEDED}", install)
    if output_of(*shlex.split(name), "-std=c++17", "-fsyntax-only", "-xc++", "-", given="#include <optional>") is None:
        return CheckResult("compiler", "warning", f"{name} cannot compile C++17. {_NOT_NEEDED}", install)
    return CheckResult("compiler", "ok", version.splitlines()[0])


def ninja() -> CheckResult:
    if version := output_of("ninja", "--version"):
        return CheckResult("ninja", "ok", version.strip())
    programs = Path(sys.executable).parent
    fix = (
        f"Activate the environment, or put {programs} on PATH."
        if (programs / "ninja").exists()
        else "pip install ninja"
    )
    return CheckResult("ninja", "warning", f"ninja is not on PATH. {_NOT_NEEDED}", fix)


def shared_memory(folder: Path = _SHARED_MEMORY) -> CheckResult:
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    detail = f"{folder} has {free / 1e9:.2f} GB free"
    if free >= _MIN_SHARED:
        return CheckResult("shared memory", "ok", detail)
    fix = f"Start the container with --shm-size 8g or --ipc host, or run: mount -o remount,size=8g {folder}"
    return CheckResult("shared memory", "warning", f"{detail}. NCCL and data workers crash when it fills.", fix)


def disk(subject: str, folder: Path, flag: str) -> CheckResult:
    folder = folder.expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    try:
        with tempfile.TemporaryFile(dir=existing) as probe:
            probe.write(b"0")
    except OSError as error:
        detail = f"{existing} cannot be written: {error.strerror}"
        return CheckResult(subject, "error", detail, f"Fix that, or name another folder with {flag}.")
    free = shutil.disk_usage(existing).free
    detail, fix = (
        f"{free / 1e9:,.1f} GB free for {folder}",
        f"Free some space, or name a folder on a larger disk with {flag}.",
    )
    if free >= _COMFORTABLE_DISK:
        return CheckResult(subject, "ok", detail)
    scale = "A model of a billion parameters is a download of 2 GB, and its checkpoint takes 12 GB."
    return CheckResult(subject, "error" if free < _MIN_DISK else "warning", f"{detail}. {scale}", fix)


def cache_disk(cache_dir: str | None) -> CheckResult:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return disk("cache disk", Path(cache_dir or os.environ.get("HF_HUB_CACHE") or home), "--cache_dir or HF_HOME")
