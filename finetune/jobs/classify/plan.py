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
from finetune.modeling.sources import pretrained

logger = logging.getLogger(__name__)

_MAX_DEFAULT_LENGTH = 8192


def describe(job: ClassifyJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    check_architecture(job.model, config)
    text_config = config.get_text_config()
    text_config.pad_token_id = getattr(text_config, "pad_token_id", None) or 0
    model = skeleton_of(pretrained(job.model, auto_class=AutoModelForSequenceClassification, config=config))
    return model, PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5), "labels": 0},
        objective_for=Classification,
        max_length=_max_length(job, config),
    )


def _max_length(job: ClassifyJob, config: Any) -> int:
    try:
        tokenizer = load_tokenizer(job.model)
    except UsageError:
        # A config alone is enough for a plan.
        tokenizer = None
    limit = model_length_limit(config, tokenizer)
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
