"""Prepares the GPU machine: installs the wheels, imports the libraries once, and records its GPU and versions."""

import gc
import importlib
import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.gpu.folder import KitFolder
from benchmarks.gpu.runner import CaseSkipped, Note
from engines.errors import UsageError

_CORE = (
    *("torch", "sklearn.metrics", "datasets", "transformers.modeling_utils"),
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "llama", "qwen2")),
)
# bitsandbytes is not here: it asks the GPU for its compute capability as it is imported.
_REST = (
    *("deepspeed", "peft", "timm.data", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"),
    *("engines.api", "engines.backends.zero.backend"),
    *("engines.models.adapters.source", "finetune.jobs.classify.setup", "finetune.commands.plan.planner"),
)
PRELOADS = ((*_CORE, *_REST), _CORE, ())
"""If one of these touches CUDA, no forked process can use it, and the kit starts again with the next."""

REHEARSAL_CARD = "a CPU (a rehearsal, whose timings mean nothing)"

_SHOWN = ("torch", "triton", "transformers", "deepspeed", "liger-kernel", "trl", "bitsandbytes")


def install(kit: KitFolder, site: Path) -> None:
    """Install the wheels into a folder that run.sh has put on the path. The machine's own packages stay."""
    packed_for, here = json.loads(kit.manifest.read_text())["python"], "{}.{}".format(*sys.version_info)
    if packed_for != here:
        raise UsageError(
            f"{kit.path} is packed for Python {packed_for}, but {sys.executable} is {here}. "
            f"Set PYTHON to another interpreter, or pack with --python {here}."
        )
    offline = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", str(site)]
    pip = subprocess.run([*command, *kit.wheels.glob("*.whl")], capture_output=True, text=True)
    if pip.returncode:
        raise UsageError(f"the wheels in {kit.wheels} could not be installed:\n{pip.stderr.strip()}")
    # Python has noted that the folder was not there.
    importlib.invalidate_caches()


def set_environment(scratch: Path, *, tiny: bool) -> None:
    """Call this before importing the libraries, which read these variables only then."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_DATASETS_CACHE"] = str(scratch / "datasets")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    # A job's own launcher must not make each case take itself for one of its ranks.
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_COMM_")) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    if tiny:
        os.environ.update(CUDA_VISIBLE_DEVICES="", FINETUNE_TEST_REHEARSAL="1", OMP_NUM_THREADS="1")
        # Inductor would take longer than all the rest.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


def preload(level: int, *, tiny: bool) -> list[str]:
    """Import the libraries, and return the imports that failed. Only the cases that need those will fail."""
    names, failures = list(PRELOADS[level]), []
    if tiny:
        names.append("tests.support.preload")
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:  # noqa: BLE001 - reported above the table
            failures.append(f"{name} cannot be imported ({type(error).__name__}: {str(error).strip():.200})")
    # A garbage collection would copy every page that a case shares with this process.
    gc.freeze()
    return failures


def describe(site: Path, note: Note, *, tiny: bool) -> None:
    """The first case. It also proves that a forked process can use the GPU."""
    import torch

    if not tiny and not torch.cuda.device_count():
        raise CaseSkipped(f"torch {torch.__version__} sees no GPU")
    # Autograd has threads of its own, which a fork can break too.
    torch.ones(8, device="cpu" if tiny else "cuda", requires_grad=True).sum().backward()
    installed = {_canonical(each.name) for each in metadata.distributions() if each.name}
    versions = {name: metadata.version(name) for name in _SHOWN if name in installed}
    note(
        card=REHEARSAL_CARD if tiny else torch.cuda.get_device_name(),
        versions={"Python": platform.python_version(), "CUDA": torch.version.cuda, **versions},
        unmet=_unmet_requirements(site, installed),
    )


def _unmet_requirements(site: Path, installed: set[str]) -> list[str]:
    from packaging.requirements import Requirement

    unmet = []
    for package in metadata.distributions(path=[str(site)]):
        for needed in map(Requirement, package.requires or ()):
            if needed.marker is not None and not needed.marker.evaluate({"extra": ""}):
                continue
            found = metadata.version(needed.name) if _canonical(needed.name) in installed else None
            if found is None or not needed.specifier.contains(found, prereleases=True):
                unmet.append(f"{package.name} asks for {needed.name}{needed.specifier}, and finds {found or 'none'}")
    return unmet


def _canonical(name: str) -> str:
    return name.lower().replace("_", "-")
