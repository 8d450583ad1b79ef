"""A job whose base model's folder is gone, with the checkpoint that it resumes named in its place."""

from dataclasses import replace
from typing import Any, TypeVar

from engines.checkpoint import stand_in
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.vision.flags import VisionJob

Job = TypeVar("Job", ClmJob, ClassifyJob, VisionJob)


def with_model_at_hand(job: Job) -> Job:
    name = job.model.model_name_or_path
    if name is None or (checkpoint := stand_in.find(name, job.training)) is None:
        return job
    changes: dict[str, Any] = {"model_name_or_path": str(checkpoint)}
    if getattr(job.model, "tokenizer_name", None) == name:
        changes["tokenizer_name"] = None
    return replace(job, model=replace(job.model, **changes))
