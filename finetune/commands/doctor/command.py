"""`finetune doctor`."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engines.distributed.launch import rank_info
from engines.errors import TrainingFailed, UsageError
from engines.options import check_options, option
from finetune.commands.doctor import device, libraries, machine, trial
from finetune.commands.doctor.finding import Finding
from finetune.flags import parsing

_INDENT = 24


@dataclass(frozen=True, kw_only=True)
class Examination:
    """Check what makes DeepSpeed fail, train two steps on two ranks, and give the fix for each fault."""

    output_dir: str = option("checkpoints", "The folder whose disk is to hold the runs.", group="doctor")
    cache_dir: str | None = option(None, "Where downloads are kept. Default: Hugging Face's cache.", group="doctor")
    timeout: float = option(300.0, "The seconds that each trial may take.", group="doctor", above=0, at_most=10**6)

    def __post_init__(self) -> None:
        check_options(self)


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(Examination, argv, prog="finetune doctor")
    if rank_info().size > 1:
        raise UsageError("finetune doctor starts its own ranks. Start it without a launcher.")
    findings: list[Finding] = []

    def show(*more: Finding) -> None:
        findings.extend(more)
        print(*map(_lines, more), sep="\n", flush=True)

    show(machine.compiler(), machine.ninja(), machine.shared_memory())
    show(machine.disk("output disk", Path(job.output_dir), "--output_dir"), machine.cache_disk(job.cache_dir))
    show(*libraries.versions())
    loaded = libraries.load(job.timeout)
    show(*loaded.findings)
    if loaded.torch is not None:
        show(device.device(loaded.torch), device.toolkit(loaded.torch))
    if loaded.torch is not None and loaded.can_train:
        for ranks, is_gpu in trial.layouts(len(loaded.torch.gpus)):
            show(trial.step(ranks, is_gpu=is_gpu, timeout=job.timeout))
    else:
        show(Finding("training step", "fault", "not tried, since a library does not load", "Mend that first."))
    faults, warnings = (sum(finding.verdict == verdict for finding in findings) for verdict in ("fault", "warning"))
    if faults:
        raise TrainingFailed(f"{faults} of {len(findings)} checks found a fault. The fixes are above.")
    print("\nThis machine can train." + " Mind the warnings above." * bool(warnings))


def _lines(finding: Finding) -> str:
    width, margin = max(shutil.get_terminal_size((120, 24)).columns, 60), " " * _INDENT
    head = f"{finding.verdict:9}{finding.subject} ".ljust(_INDENT)
    wrapper = textwrap.TextWrapper(width, margin, margin, break_long_words=False, break_on_hyphens=False)
    fix = wrapper.wrap(f"Fix: {finding.fix}") if finding.fix else []
    return "\n".join([head + wrapper.fill(finding.seen).lstrip(), *fix])
