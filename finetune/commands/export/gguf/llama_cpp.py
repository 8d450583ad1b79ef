"""Runs llama.cpp's own programs: its quantiser, and the converter of a checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from engines.errors import TrainingFailed, UsageError

_CONVERTER, _QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
_LAST_LINES = 3


class NeedsConverter(Exception):
    """The model's architecture or tokenizer is not one that is known here. llama.cpp's converter may know it."""


def find_quantizer(folder: str | None, quantization: str) -> Path:
    """Look in a release, an installation or a built checkout, and then on the PATH."""
    places = [str(Path(folder, place)) for place in (".", "bin", "build/bin")] if folder else []
    if found := shutil.which(_QUANTIZER, path=os.pathsep.join([*places, *os.get_exec_path()])):
        return Path(found).absolute()
    raise UsageError(
        f"--quantization {quantization} needs llama.cpp's {_QUANTIZER}, which is not on the PATH"
        f"{f' or in {folder}' if folder else ''}. Install llama.cpp and name its folder with --llama_cpp_dir, or pass "
        "--quantization q8_0."
    )


def find_converter(folder: str | None, reason: NeedsConverter) -> Path:
    if folder and Path(folder, _CONVERTER).is_file():
        return Path(folder, _CONVERTER).absolute()
    raise UsageError(
        f"{reason}, so the export needs llama.cpp's {_CONVERTER}{f', which is not in {folder}' if folder else ''}. "
        "Name a checkout of llama.cpp's source with --llama_cpp_dir."
    )


def quantize(quantizer: Path, source: Path, target: Path, quantization: str) -> None:
    if failure := _failure_of(quantizer, source, target, quantization.upper()):
        raise TrainingFailed(f"{quantizer} failed:\n{failure}")


def convert(converter: Path, model: Path, target: Path, stored_type: str, name: str) -> None:
    """The converter pins transformers 4, so it runs in the checkout's own .venv if there is one."""
    environment = converter.with_name(".venv")
    python = shutil.which("python", path=environment / "bin") or sys.executable
    flags = (f"--outfile={target}", f"--outtype={stored_type}", f"--model-name={name}")
    if failure := _failure_of(python, converter, model, *flags):
        raise UsageError(
            f"{converter} could not convert the model:\n{failure}\nUpdate the checkout, and install its "
            f"requirements.txt in a virtual environment at {environment}."
        )


def _failure_of(*command: str | Path) -> str | None:
    """Run a program. If it fails, return the end of its output, since it also prints a line for every tensor."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode == 0:
        return None
    return "\n".join(done.stdout.strip().splitlines()[-_LAST_LINES:]) or f"exit status {done.returncode}"
