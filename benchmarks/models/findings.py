"""The findings of the checks, and the JSON files that store them."""

import json
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from engines.errors import UsageError


class WrongResult(Exception):
    """A run finished, but its result differs from that of plain PyTorch, transformers or peft."""


class NotComparable(Exception):
    """Plain PyTorch, on one example at a time, cannot say what the right result is."""


@dataclass(frozen=True)
class Finding:
    """`no` means that the run was refused, or warned that it left a fast path off. `wrong` includes a crash."""

    verdict: Literal["yes", "no", "wrong", "untested"]
    cause: str = ""


Findings = dict[str, Finding]


def findings_of(name: str, check: Callable[[], Findings | None]) -> Findings:
    """Run a check. Return its verdict under `name`, with any other findings that it returned."""
    try:
        return {name: Finding("yes")} | (check() or {})
    except UsageError as error:
        return {name: Finding("no", str(error))}
    except WrongResult as error:
        return {name: Finding("wrong", str(error))}
    except NotComparable as error:
        return {name: Finding("untested", str(error))}
    except Exception as error:  # noqa: BLE001 - a crash is a finding
        traceback.print_exc()
        return {name: Finding("wrong", f"crash: {summary_of(error)}")}


def has_verdict(findings: Findings, *verdicts: str) -> bool:
    return any(finding.verdict in verdicts for finding in findings.values())


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def read_findings(path: Path) -> Findings:
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    return {name: Finding(**finding) for name, finding in stored.items()}


def write_findings(path: Path, findings: Findings) -> None:
    """Replace the file atomically, since the process may be killed at any moment."""
    scratch = path.with_suffix(".incomplete")
    scratch.write_text(json.dumps({name: asdict(finding) for name, finding in findings.items()}, indent=1))
    scratch.replace(path)
