"""Exports a model to the hub, for `finetune export --hub_model_id` and for a job's `--push_to_hub`."""

import logging
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from engines.distributed.launch import rank_info
from engines.errors import TrainingFailed, UsageError
from engines.system.terminal import printable
from finetune.commands.export.flags import ExportJob
from finetune.flags.command_line import as_flags
from finetune.jobs.flags import JobFlags
from finetune.jobs.hub_options import RepositoryOptions

if TYPE_CHECKING:
    from finetune.commands.export.repository import Repository

logger = logging.getLogger(__name__)


@contextmanager
def pushed_to_hub(job: JobFlags) -> Iterator[None]:
    """Around a job's training. With --push_to_hub, check the right to upload before it, and upload after it."""
    info, folder = rank_info(), job.training.output_dir
    if not job.hub.push_to_hub:
        if job.hub.hub_model_id:
            logger.warning("--hub_model_id has no effect without --push_to_hub, so nothing will be uploaded.")
        yield
        return
    if not getattr(job, "do_train", True):
        raise UsageError("--push_to_hub uploads a trained model, and --do_train is false. Use `finetune export`.")
    if folder is None:
        raise UsageError("--push_to_hub needs an --output_dir, whose model it uploads.")
    name = job.hub.hub_model_id or Path(folder).resolve().name
    options = RepositoryOptions(
        hub_model_id=name, hub_private_repo=job.hub.hub_private_repo, hub_revision=job.hub.hub_revision
    )
    # The ranks of the first machine all ask, so that they fail together. The other machines need no token.
    repository = _writable(options) if info.rank == info.local_rank else None
    yield
    if repository is not None and info.rank == 0:
        _upload(ExportJob(model_name_or_path=folder, hub=options), repository)


def export_to_hub(job: ExportJob) -> None:
    if not Path(job.model_name_or_path).is_dir():
        raise UsageError(f"{job.model_name_or_path}: no such folder.")
    _upload(job, _writable(job.hub))


def _writable(options: RepositoryOptions) -> "Repository":
    # This imports torch, which `--help` should not wait for.
    from finetune.commands.export.repository import Repository

    return Repository.writable(options)


def _upload(job: ExportJob, repository: "Repository") -> None:
    from finetune.commands.export.run import export

    with _export_folder(job) as folder:
        export(replace(job, output_dir=str(folder), hub=replace(job.hub, hub_model_id=repository.name)))
        try:
            repository.upload(folder)
        except TrainingFailed as error:
            kept = job.output_dir or job.model_name_or_path
            raise TrainingFailed(f"{error} The model is in {kept}. To try again:\n  {_retry(job)}") from error
    print(printable(f"Uploaded the model to {repository.url}"))


@contextmanager
def _export_folder(job: ExportJob) -> Iterator[Path]:
    """With no --output_dir, a folder beside the run's, since /tmp is often too small."""
    if job.output_dir:
        yield Path(job.output_dir)
        return
    beside = Path(job.model_name_or_path).resolve().parent
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".upload-", dir=beside)
    except OSError as error:
        raise UsageError(f"{beside}: {error.strerror}. Upload with `finetune export --output_dir`.") from error
    with scratch:
        yield Path(scratch.name, "model")


def _retry(job: ExportJob) -> str:
    usual = asdict(ExportJob(model_name_or_path="-", output_dir="-"))
    values = {**asdict(job), **asdict(job.hub)}
    usual |= usual["hub"]
    left_out = ("model_name_or_path", "output_dir", "hub")
    given = {name: value for name, value in values.items() if name not in left_out and value != usual[name]}
    return shlex.join(["finetune", "export", job.model_name_or_path, *as_flags(given)])
