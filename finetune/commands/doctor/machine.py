"""Checks of the machine itself, which need none of the libraries."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from finetune.commands.doctor.finding import Finding

_NOT_NEEDED = "The jobs run without it; --torch_compile needs it, as do DeepSpeed's operators in other programs."
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED, _LEAST_DISK, _COMFORTABLE_DISK = 1e9, 1e9, 20e9
_TOOL_SECONDS = 60


def output_of(*command: str, given: str = "") -> str | None:
    """None if the program is missing, fails or hangs."""
    try:
        return subprocess.run(
            command, input=given, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def compiler() -> Finding:
    name = os.environ.get("CXX") or "c++"
    install = "Install one (apt install g++), or set CXX to it."
    if not (version := output_of(*shlex.split(name), "--version")):
        return Finding("compiler", "warning", f"{name} does not run. {_NOT_NEEDED}", install)
    if output_of(*shlex.split(name), "-std=c++17", "-fsyntax-only", "-xc++", "-", given="#include <optional>") is None:
        return Finding("compiler", "warning", f"{name} cannot compile C++17. {_NOT_NEEDED}", install)
    return Finding("compiler", "ok", version.splitlines()[0])


def ninja() -> Finding:
    if version := output_of("ninja", "--version"):
        return Finding("ninja", "ok", version.strip())
    programs = Path(sys.executable).parent
    fix = (
        f"Activate the environment, or put {programs} on PATH."
        if (programs / "ninja").exists()
        else "pip install ninja"
    )
    return Finding("ninja", "warning", f"ninja is not on PATH. {_NOT_NEEDED}", fix)


def shared_memory(folder: Path = _SHARED_MEMORY) -> Finding:
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    seen = f"{folder} has {free / 1e9:.2f} GB free"
    if free >= _LEAST_SHARED:
        return Finding("shared memory", "ok", seen)
    fix = f"Start the container with --shm-size 8g or --ipc host, or run: mount -o remount,size=8g {folder}"
    return Finding("shared memory", "warning", f"{seen}. NCCL and data workers crash when it fills.", fix)


def disk(subject: str, folder: Path, flag: str) -> Finding:
    folder = folder.expanduser().absolute()
    there = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    try:
        with tempfile.TemporaryFile(dir=there) as probe:
            probe.write(b"0")
    except OSError as error:
        seen = f"{there} cannot be written: {error.strerror}"
        return Finding(subject, "fault", seen, f"Mend that, or name another folder with {flag}.")
    free = shutil.disk_usage(there).free
    seen, fix = f"{free / 1e9:,.1f} GB free for {folder}", f"Make room, or name a folder on a larger disk with {flag}."
    if free >= _COMFORTABLE_DISK:
        return Finding(subject, "ok", seen)
    scale = "A model of a billion parameters is a download of 2 GB, and its checkpoint takes 12 GB."
    return Finding(subject, "fault" if free < _LEAST_DISK else "warning", f"{seen}. {scale}", fix)


def cache_disk(cache_dir: str | None) -> Finding:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return disk("cache disk", Path(cache_dir or os.environ.get("HF_HUB_CACHE") or home), "--cache_dir or HF_HOME")
