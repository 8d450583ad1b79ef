"""The token classification job's part of `finetune plan`."""

import torch
from torch import Tensor, nn

from engines.objectives.tagging.objective import Tagging
from finetune.inputs.options import max_length_or_default
from finetune.inputs.tag.words import DEFAULT_MAX_LENGTH
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.plan_lengths import length_limit_for
from finetune.jobs.tag.flags import TagJob
from finetune.modeling.loading import load_config
from finetune.modeling.task_heads import TOKEN_CLASSIFICATION


def describe(job: TagJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    limit = length_limit_for(job.model, config)
    return TOKEN_CLASSIFICATION.skeleton(job.model, config), PlanWorkload(
        example=_example,
        objective_for=lambda _: Tagging([str(number) for number in range(config.num_labels)]),
        max_length=max_length_or_default(job.data.max_length, DEFAULT_MAX_LENGTH, limit),
        positions=limit,
    )


def _example(length: int) -> dict[str, Tensor]:
    return {"input_ids": torch.full((length,), 5), "labels": torch.zeros(length, dtype=torch.int64)}
