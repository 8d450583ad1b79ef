"""All the checks of one class, in a process that was forked for it."""

import os
import tempfile
import traceback
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from benchmarks.models import checks, classes
from benchmarks.models.case import Case
from benchmarks.models.findings import Finding, Findings, findings_of, read_findings, summary_of, write_findings
from benchmarks.models.processes import Limits, on_two_ranks, run_within

CHECKS = ("training", "new_head", "lora", "full_size", "tensor_parallel", "pipeline_parallel")

_UNFINISHED = Finding("wrong", "its process died, or was stopped at the limit of time or memory")
_RANK_TIMEOUT_SECONDS = 60


def sweep_class(class_name: str, results: Path, names: Collection[str], limits: Limits) -> Findings:
    """Run the named checks. Add their findings to CLASS.json, and write their output to CLASS.log."""
    path = results / f"{class_name}.json"
    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        case, so_far = Case(class_name, Path(folder)), Path(folder, "findings.json")
        write_findings(so_far, read_findings(path))
        run_within(limits, partial(_run_checks, case, names, so_far, path.with_suffix(".log")))
        findings = read_findings(so_far)
    write_findings(path, findings)
    return findings


def _run_checks(case: Case, names: Collection[str], path: Path, log: Path) -> None:
    """Each check is recorded as unfinished before it starts, since the process may not outlive it."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    findings = read_findings(path)
    write_findings(path, {"training": _UNFINISHED})
    if outcome := _prepare(case):
        write_findings(path, {"training": outcome})
        return
    for name in CHECKS:
        applies = name != "new_head" or classes.is_classifier(case.class_name)
        if applies and (name in names or name not in findings or findings[name].verdict in ("wrong", "untested")):
            write_findings(path, findings | {name: _UNFINISHED})
            start = sum(os.times()[:4])
            findings |= findings_of(name, partial(_check, name, case, findings))
            print(f"{name} ({sum(os.times()[:4]) - start:.2f} s): {findings[name]}", flush=True)
        if findings["training"].verdict != "yes":
            findings = {"training": findings["training"]}
            break
    write_findings(path, findings)


def _prepare(case: Case) -> Finding | None:
    """Write the files and train the reference. If either fails, return the class's finding."""
    try:
        case.write_files()
    except Exception as error:  # noqa: BLE001 - a failure of transformers, not of ds-finetune
        traceback.print_exc()
        return Finding("untested", f"it could not be built tiny ({summary_of(error)})")
    try:
        _ = case.reference
    except Exception as error:  # noqa: BLE001 - a failure of transformers, not of ds-finetune
        traceback.print_exc()
        # It may need an image, for example. Then ds-finetune must refuse it.
        ours = findings_of("training", partial(_train, case))["training"]
        untested = Finding("untested", f"it trains, but plain transformers fails on it ({summary_of(error)})")
        return untested if ours.verdict == "yes" else ours
    return None


def _check(name: str, case: Case, earlier: Findings) -> Findings | None:
    if name == "training":
        return checks.check_training(case)
    if name == "full_size":
        return checks.check_full_size(case.class_name, earlier)
    if name == "new_head":
        checks.check_new_head(case)
    elif name == "lora":
        checks.check_lora(case)
    else:
        return _check_on_two_ranks(name, case)
    return None


def _check_on_two_ranks(layout: str, case: Case) -> Findings | None:
    def train() -> None:
        # After a fork, torch rebuilds its thread pool on first use, which fails if two threads do so at once.
        torch.set_num_threads(1)
        case.fine_tune(layout, ddp_timeout=_RANK_TIMEOUT_SECONDS, **{f"{layout}_size": 2})

    found = [findings[layout] for findings in on_two_ranks(partial(findings_of, layout, train))]
    if failures := [finding for finding in found if finding.verdict != "yes"]:
        # A rank that crashes takes the other with it.
        return {
            layout: min(failures, key=lambda finding: (finding.verdict != "wrong", "lost contact" in finding.cause))
        }
    checks.compare_run(case, case.folder / layout)
    return None


def _train(case: Case) -> None:
    case.fine_tune("trained")
