"""The sample run, which a job does when neither a model nor data is named."""

import logging
from pathlib import Path

from finetune.jobs.flags import JobFlags

logger = logging.getLogger(__name__)


def sample_path(name: str) -> Path:
    """Return the path of a sample data set. A wheel has data/ inside this package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data"
    return (installed if installed.is_dir() else package.parent / "data") / name


def announce_if_sample(job: JobFlags) -> None:
    if job.is_sample:
        logger.info(
            "This is the sample run: %s learns %s. For a run of your own, pass --model_name_or_path and --%s.",
            job.model.model_name_or_path,
            job.sample_task,
            job.data_flags[0],
        )
