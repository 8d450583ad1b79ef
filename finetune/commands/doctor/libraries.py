"""Checks that the libraries have the right versions and can be imported."""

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
from finetune.commands.doctor.importing import MARK, TRIALS
from finetune.commands.doctor.result import CheckResult
from finetune.flags.command_line import module_command

_SHOWN = ("torch", "deepspeed", "transformers", "accelerate", "peft")
_ONLY_FOR = {"bitsandbytes": "--load_in_4bit, --load_in_8bit and the 8-bit and paged optimizers"}
_FIXES = {
    "torchvision": "Install the build of torchvision that matches this torch: pip install --force-reinstall torch "
    "torchvision",
    "bitsandbytes": "`python -m bitsandbytes` says what it looks for. Then: pip install --force-reinstall --no-deps "
    "bitsandbytes",
}


@dataclass(frozen=True)
class ImportReport:
    results: list[CheckResult]
    torch: TorchBuild | None

    @property
    def can_train(self) -> bool:
        return all(result.status != "error" for result in self.results)


def versions(package: str = "ds-finetune") -> list[CheckResult]:
    try:
        requirements = [Requirement(line) for line in metadata.requires(package) or ()]
    except metadata.PackageNotFoundError:
        return [CheckResult("versions", "error", f"{package} is not installed", "In its checkout, run: pip install .")]
    needed = [each for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})]
    if errors := [error for each in needed for error in _unmet(each)]:
        return errors
    shown = [f"{each.name} {metadata.version(each.name)}" for each in needed if each.name in _SHOWN]
    return [CheckResult("versions", "ok", ", ".join([f"Python {platform.python_version()}", *shown]))]


def load(timeout: float) -> ImportReport:
    """Import the libraries in a child process, since a broken one may crash or hang."""
    command = module_command("finetune.commands.doctor.importing")
    # On some CPUs, bitsandbytes would look on the hub for a kernel.
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        ended = subprocess.run(command, capture_output=True, timeout=timeout, env=offline, check=False)
        output, code = ended.stdout, ended.returncode
        cause = f"it crashed with {signal.Signals(-code).name}" if code < 0 else f"it exited with status {code}"
        if stderr := ended.stderr.decode(errors="replace").splitlines():
            cause += f", after {stderr[-1]!r:.300}"
    except subprocess.TimeoutExpired as timed_out:
        output, cause = timed_out.stdout or b"", f"it was still loading after {timeout:g} s (--timeout)"
    lines = output.decode(errors="replace").splitlines()
    reports = dict(json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
    errors = {name: report["error"] for name, report in reports.items() if "error" in report}
    if unreported := [name for name in TRIALS if name not in reports]:
        errors[unreported[0]] = cause
    results = [_failure(name, error) for name, error in errors.items()]
    if not errors.keys() - _ONLY_FOR.keys():
        results.insert(0, CheckResult("libraries", "ok", f"{', '.join(n for n in TRIALS if n not in _ONLY_FOR)} load"))
    if "bitsandbytes" in reports.keys() - errors.keys():
        results.append(CheckResult("bitsandbytes", "ok", "a matrix survives 4-bit quantisation"))
    return ImportReport(results, None if "torch" in errors else TorchBuild(**reports["torch"]))


def _unmet(requirement: Requirement) -> Iterator[CheckResult]:
    fix = f'pip install "{requirement}"'
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        yield CheckResult("versions", "error", f"{requirement.name} is not installed", fix)
        return
    if not requirement.specifier.contains(version, prereleases=True):
        yield CheckResult(
            "versions", "error", f"{requirement.name} is {version}, and must be {requirement.specifier}", fix
        )


def _failure(name: str, error: str) -> CheckResult:
    fix = _FIXES.get(name, f"If no error above is the cause: pip install --force-reinstall --no-deps {name}")
    if name in _ONLY_FOR:
        return CheckResult(name, "warning", f"does not work: {error}. Only {_ONLY_FOR[name]} need it.", fix)
    return CheckResult(name, "error", f"does not load: {error}", fix)
