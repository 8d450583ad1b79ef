"""Whether the libraries are of the right versions, and load."""

import json
import os
import platform
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from finetune.commands.doctor.device import TorchBuild
from finetune.commands.doctor.finding import Finding
from finetune.commands.doctor.importing import MARK, TRIALS
from finetune.flags.command_line import python_running

_SHOWN = ("torch", "deepspeed", "transformers", "accelerate", "peft")
_ONLY_FOR = {"bitsandbytes": "--load_in_4bit, --load_in_8bit and --optim adamw_8bit"}
_FIXES = {
    "torchvision": "Install the build of torchvision that belongs to this torch: pip install --force-reinstall torch "
    "torchvision",
    "bitsandbytes": "`python -m bitsandbytes` says what it looks for. Then: pip install --force-reinstall --no-deps "
    "bitsandbytes",
}


@dataclass(frozen=True)
class Loaded:
    findings: list[Finding]
    torch: TorchBuild | None

    @property
    def can_train(self) -> bool:
        return all(finding.verdict != "fault" for finding in self.findings)


def versions(package: str = "ds-finetune") -> list[Finding]:
    try:
        requirements = [Requirement(line) for line in metadata.requires(package) or ()]
    except metadata.PackageNotFoundError:
        return [Finding("versions", "fault", f"{package} is not installed", "In its checkout, run: pip install .")]
    needed = [each for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})]
    if faults := [fault for each in needed for fault in _unmet(each)]:
        return faults
    shown = [f"{each.name} {metadata.version(each.name)}" for each in needed if each.name in _SHOWN]
    return [Finding("versions", "ok", ", ".join([f"Python {platform.python_version()}", *shown]))]


def load(timeout: float) -> Loaded:
    """In another process, which a broken library may crash or hang."""
    command = python_running("finetune.commands.doctor.importing")
    # On some CPUs, bitsandbytes would look on the hub for a kernel.
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        ended = subprocess.run(command, capture_output=True, timeout=timeout, env=offline, check=False)
        output, code = ended.stdout, ended.returncode
        cause = f"it crashed with {signal.Signals(-code).name}" if code < 0 else f"it exited with status {code}"
        cause += "".join(f", after {line!r:.300}" for line in ended.stderr.decode(errors="replace").splitlines()[-1:])
    except subprocess.TimeoutExpired as late:
        output, cause = late.stdout or b"", f"it was still loading after {timeout:g} s (--timeout)"
    lines = output.decode(errors="replace").splitlines()
    reports = dict(json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
    errors = {name: report["error"] for name, report in reports.items() if "error" in report}
    if unreported := [name for name in TRIALS if name not in reports]:
        errors[unreported[0]] = cause
    findings = [_failure(name, error) for name, error in errors.items()]
    if not errors.keys() - _ONLY_FOR.keys():
        findings.insert(0, Finding("libraries", "ok", f"{', '.join(n for n in TRIALS if n not in _ONLY_FOR)} load"))
    if "bitsandbytes" in reports.keys() - errors.keys():
        findings.append(Finding("bitsandbytes", "ok", "a matrix comes back from 4 bits"))
    return Loaded(findings, None if "torch" in errors else TorchBuild(**reports["torch"]))


def _unmet(requirement: Requirement) -> Iterator[Finding]:
    fix = f'pip install "{requirement}"'
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        yield Finding("versions", "fault", f"{requirement.name} is not installed", fix)
        return
    if not requirement.specifier.contains(version, prereleases=True):
        yield Finding("versions", "fault", f"{requirement.name} is {version}, and must be {requirement.specifier}", fix)


def _failure(name: str, error: str) -> Finding:
    fix = _FIXES.get(name, f"If no fault above is the cause: pip install --force-reinstall --no-deps {name}")
    if name in _ONLY_FOR:
        return Finding(name, "warning", f"does not work: {error}. Only {_ONLY_FOR[name]} need it.", fix)
    return Finding(name, "fault", f"does not load: {error}", fix)
