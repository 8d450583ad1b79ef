"""The text classification job's part of `finetune plan`."""

import torch
from torch import nn

from engines.objectives.classification.objective import Classification
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.plan_lengths import length_limit_for, planned_length
from finetune.modeling.loading import load_config
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION


def describe(job: ClassifyJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    limit = length_limit_for(job.model, config)
    return SEQUENCE_CLASSIFICATION.skeleton(job.model, config), PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5), "labels": 0},
        objective_for=Classification,
        max_length=planned_length(job.data.max_length, limit),
        positions=limit,
    )
