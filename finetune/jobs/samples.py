"""The sample run, which a job does when neither a model nor data is named."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.jobs.flags import JobFlags

logger = logging.getLogger(__name__)


def sample_path(name: str) -> Path:
    """Return the path of a sample data set. A wheel has data/ inside this package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data"
    return (installed if installed.is_dir() else package.parent / "data") / name


def sample_files(name: str, values: Mapping[str, Any]) -> dict[str, tuple[str]]:
    """Return the data flags for the sample `name`, which has `{split}` in it. Held-out rows replace its validation."""
    splits = ("train",) if "validation_split_percentage" in values else ("train", "validation")
    return {f"{split}_file": (str(sample_path(name.format(split=split))),) for split in splits}


def announce_if_sample(job: JobFlags) -> None:
    if job.is_sample:
        logger.info(
            "This is the sample run: %s learns %s. For a run of your own, pass --model_name_or_path and --%s.",
            job.model.model_name_or_path,
            job.sample_task,
            job.data_flags[0],
        )
