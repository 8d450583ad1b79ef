"""`finetune report RUN...`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engines.errors import UsageError
from engines.options import check_options, option
from finetune.flags import parsing

_USAGE = "finetune report RUN..."


@dataclass(frozen=True, kw_only=True)
class ReportJob:
    """Write an HTML report on a run, or on several with their curves overlaid. A run need not have finished."""

    examples = "finetune report runs/lora runs/full --output_file comparison.html"

    runs: tuple[str, ...] = option((), "RUN: a job's output folder.", group="report")
    output_file: str | None = option(
        None,
        "The file to write. Default: report.html in the run's folder, or in the current folder for several runs.",
        group="report",
    )

    def __post_init__(self) -> None:
        check_options(self)
        if not self.runs:
            raise UsageError(f"name the runs' folders: {_USAGE}")
        if self.output_file and Path(self.output_file).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--output_file must end in .html, and {self.output_file} does not.")


def main(argv: Sequence[str]) -> None:
    job = parsing.parse(ReportJob, parsing.name_positionals(argv, "runs"), prog=_USAGE)
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    import torch

    from engines.distributed.world import World
    from engines.reporting.history import History
    from engines.reporting.report.page import write_report
    from engines.storage.run_folder import REPORT_FILE, STATUS_FILE, RunFolder
    from engines.system import atomic

    folders = list({Path(name).resolve(): Path(name) for name in job.runs}.values())
    for folder in folders:
        if not (folder / STATUS_FILE).is_file():
            cause = f"it has no {STATUS_FILE}" if folder.is_dir() else "there is no such folder"
            nearby = [path.parent for path in (*folder.parent.glob(STATUS_FILE), *folder.glob(f"*/{STATUS_FILE}"))]
            advice = f"Did you mean {max(nearby)}?" if nearby else "Name a job's --output_dir."
            raise UsageError(f"{folder} is not a run: {cause}. {advice}")
    runs = [History.of(RunFolder(folder, World(torch.device("cpu")))) for folder in folders]
    path = Path(job.output_file or (REPORT_FILE if len(folders) > 1 else folders[0] / REPORT_FILE))
    with atomic.writing(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_report(runs, path)
    print(f"The report is in {path}")
