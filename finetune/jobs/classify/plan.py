"""The text classification job's part of `finetune plan`."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from engines.errors import UsageError
from engines.models.pretrained import skeleton_of
from engines.objectives.classification.objective import Classification
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.options import check_max_length
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.interfaces import PlanWorkload
from finetune.modeling.classifier import check_architecture
from finetune.modeling.loading import load_config, load_tokenizer
from finetune.modeling.options import ModelOptions
from finetune.modeling.sources import pretrained

logger = logging.getLogger(__name__)

_MAX_DEFAULT_LENGTH = 8192


def describe(job: ClassifyJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    limit = length_limit_for(job.model, config)
    return skeleton_for(job.model, config), PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5), "labels": 0},
        objective_for=Classification,
        max_length=_max_length(job, limit),
        positions=limit,
    )


def skeleton_for(options: ModelOptions, config: Any) -> nn.Module:
    check_architecture(options, config)
    text_config = config.get_text_config()
    text_config.pad_token_id = getattr(text_config, "pad_token_id", None) or 0
    return skeleton_of(pretrained(options, auto_class=AutoModelForSequenceClassification, config=config))


def length_limit_for(options: ModelOptions, config: Any) -> int | None:
    try:
        tokenizer = load_tokenizer(options)
    except UsageError:
        # A config alone is enough for a plan.
        tokenizer = None
    return model_length_limit(config, tokenizer)


def _max_length(job: ClassifyJob, limit: int | None) -> int:
    if job.data.max_length:
        check_max_length(job.data.max_length, limit)
        return job.data.max_length
    if limit is not None and limit <= _MAX_DEFAULT_LENGTH:
        return limit
    logger.warning(
        "The job would keep longer texts, but the plan and its command truncate them at %d tokens. Pass --max_length.",
        _MAX_DEFAULT_LENGTH,
    )
    return _MAX_DEFAULT_LENGTH
