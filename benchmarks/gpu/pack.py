"""Gathers all that the kit needs and a machine with torch and transformers may lack."""

import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from benchmarks.gpu.folder import ROOT, KitFolder
from engines.errors import UsageError

MAX_BYTES = 60_000_000

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BERT = "google/bert_uncased_L-2_H-128_A-2"
_DOLLY, _MRPC = "dolly/train_3.json", ("glue/MRPC/train.tsv", "glue/MRPC/dev.tsv")
_WHEELS = (
    *("accelerate", "bitsandbytes", "liger-kernel", "peft", "timm", "trl"),
    *("datasets", "dill", "multiprocess", "xxhash", "openpyxl", "et-xmlfile", "chardet"),
    *("einops", "hjson", "msgpack", "py-cpuinfo"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("pytest", "pytest-timeout", "iniconfig", "pluggy"),
)
# pip matches each tag exactly.
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def pack(kit: KitFolder, data: Path, python_version: str, cuda_version: str) -> int:
    """Fill the kit's folder, and return its size in bytes."""
    for name in (_DOLLY, *_MRPC):
        if not (data / name).is_file():
            raise UsageError(f"{data / name} is missing. --data must name a folder with {_DOLLY} and glue/MRPC.")
    pins = [_pinned(name) for name in _WHEELS]
    _empty(kit)
    kit.manifest.write_text(json.dumps({"python": python_version, "cuda": cuda_version}))
    kit.mrpc.mkdir(parents=True)
    shutil.copyfile(data / _DOLLY, kit.dolly)
    for name in _MRPC:
        shutil.copyfile(data / name, kit.mrpc / Path(name).name)

    target = ["--python-version", python_version, "--implementation", "cp", *(f"--platform={p}" for p in _PLATFORMS)]
    _pip("download", "--only-binary=:all:", *target, "--dest", str(kit.wheels), *pins)
    # DeepSpeed publishes no wheel. The one that pip builds is pure Python.
    _pip("wheel", "--wheel-dir", str(kit.wheels), _pinned("deepspeed"), str(ROOT))
    (bitsandbytes,) = kit.wheels.glob("bitsandbytes-*.whl")
    keep_one_cuda_library(bitsandbytes, cuda_version)

    _download(_TOKENIZER, kit.tokenizer, ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
    _download(_BERT, kit.bert, ["config.json", "model.safetensors", "vocab.txt"])
    return checked_size(kit.path)


def checked_size(folder: Path) -> int:
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    total = sum(sizes.values())
    if total > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        listed = ", ".join(f"{path.relative_to(folder)} ({sizes[path] / 1e6:.1f} MB)" for path in largest)
        raise UsageError(
            f"{folder} holds {total / 1e6:.1f} MB, and a kit may have {MAX_BYTES / 1e6:.0f}. The largest files are "
            f"{listed}. Remove those that the machine has already."
        )
    return total


def keep_one_cuda_library(wheel: Path, cuda_version: str) -> None:
    """bitsandbytes has a library for each version of CUDA and ROCm, and they alone would fill the kit."""
    prefix, slim = "bitsandbytes/libbitsandbytes_", wheel.with_suffix(".slim")
    wanted = f"{prefix}cuda{cuda_version.replace('.', '')}.so"
    with zipfile.ZipFile(wheel) as source:
        libraries = {name for name in source.namelist() if name.startswith(prefix)}
        if wanted not in libraries:
            digits = sorted(Path(name).stem.rpartition("cuda")[2] for name in libraries if "cuda" in name)
            versions = ", ".join(f"{number[:-1]}.{number[-1]}" for number in digits)
            raise UsageError(f"bitsandbytes has no library for --cuda {cuda_version}. Choose from {versions}.")
        dropped = libraries - {wanted, f"{prefix}cpu.so"}
        with zipfile.ZipFile(slim, "w") as target:
            for entry in source.infolist():
                if entry.filename in dropped:
                    continue
                content = source.read(entry)
                if entry.filename.endswith(".dist-info/RECORD"):
                    lines = content.splitlines(keepends=True)
                    content = b"".join(line for line in lines if line.decode().partition(",")[0] not in dropped)
                target.writestr(entry, content)
    slim.replace(wheel)


def _empty(kit: KitFolder) -> None:
    """Remove an earlier kit's files, since two versions of one wheel would stop the install."""
    if kit.path.exists() and not kit.manifest.exists() and (kit.path.is_file() or any(kit.path.iterdir())):
        raise UsageError(f"{kit.path} is neither empty nor a kit. Name a new folder.")
    kit.path.mkdir(parents=True, exist_ok=True)
    for folder in (kit.wheels, kit.tokenizer, kit.bert, kit.dolly.parent):
        if folder.exists():
            shutil.rmtree(folder)


def _pinned(name: str) -> str:
    """The kit takes along the versions that the tests ran on here."""
    try:
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        raise UsageError(f"{name} is not installed. Pack from the environment that `make install` makes.") from None


def _pip(command: str, *arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments]).returncode:
        raise UsageError(f"`pip {command}` failed, for the reason above. Packing needs a package index.")


def _download(model: str, folder: Path, files: list[str]) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for name in files:
        shutil.copyfile(hf_hub_download(model, name), folder / name)
