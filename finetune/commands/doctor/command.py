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
from finetune.commands.doctor.result import CheckResult
from finetune.flags import parsing

_INDENT = 24


@dataclass(frozen=True, kw_only=True)
class DoctorJob:
    """Check for the usual causes of DeepSpeed failures, train two steps on two ranks, and suggest fixes."""

    output_dir: str = option("checkpoints", "The output folder whose disk to check.", group="doctor")
    cache_dir: str | None = option(None, "Where downloads are cached. Default: Hugging Face's cache.", group="doctor")
    timeout: float = option(300.0, "The time limit of each trial, in seconds.", group="doctor", above=0, at_most=10**6)

    def __post_init__(self) -> None:
        check_options(self)


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(DoctorJob, argv, prog="finetune doctor")
    if rank_info().size > 1:
        raise UsageError("finetune doctor starts its own ranks. Start it without a launcher.")
    results: list[CheckResult] = []

    def show(*more: CheckResult) -> None:
        results.extend(more)
        print(*map(_lines, more), sep="\n", flush=True)

    show(machine.compiler(), machine.ninja(), machine.shared_memory())
    show(machine.disk("output disk", Path(job.output_dir), "--output_dir"), machine.cache_disk(job.cache_dir))
    show(*libraries.versions())
    loaded = libraries.load(job.timeout)
    show(*loaded.results)
    if loaded.torch is not None:
        show(device.device(loaded.torch), device.toolkit(loaded.torch))
    if loaded.torch is not None and loaded.can_train:
        for ranks, is_gpu in trial.layouts(len(loaded.torch.gpus)):
            show(trial.step(ranks, is_gpu=is_gpu, timeout=job.timeout))
    else:
        show(CheckResult("training step", "error", "not tried, since a library does not load", "Fix that first."))
    statuses = [result.status for result in results]
    if errors := statuses.count("error"):
        raise TrainingFailed(f"{errors} of {len(results)} checks failed. The fixes are above.")
    print("\nThis machine can train." + (" See the warnings above." if "warning" in statuses else ""))


def _lines(result: CheckResult) -> str:
    width, margin = max(shutil.get_terminal_size((120, 24)).columns, 60), " " * _INDENT
    head = f"{result.status:9}{result.subject} ".ljust(_INDENT)
    wrapper = textwrap.TextWrapper(width, margin, margin, break_long_words=False, break_on_hyphens=False)
    fix = wrapper.wrap(f"Fix: {result.fix}") if result.fix else []
    return "\n".join([head + wrapper.fill(result.detail).lstrip(), *fix])
