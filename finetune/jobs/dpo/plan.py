"""The preference tuning job's part of `finetune plan`."""

from typing import Any

import torch
from torch import nn

from engines.models.rope_config import position_limit
from engines.objectives.preference.objective import Preference
from finetune.inputs.pairs.examples import pair_max_length
from finetune.jobs.clm.plan import skeleton_for
from finetune.jobs.dpo.flags import DpoJob
from finetune.jobs.interfaces import PlanWorkload
from finetune.modeling.rope import is_extensible, length_limit, load_extended_config


def describe(job: DpoJob) -> tuple[nn.Module, PlanWorkload]:
    """A reference model is left out, since it is released before the trained model is allocated."""
    config = load_extended_config(job.model, job.rope, job.data.max_length)
    is_unpaired = job.preference.is_unpaired
    model = skeleton_for(job.model, config)
    max_length = pair_max_length(job.data.max_length, length_limit(config, job.data.max_length))
    return model, PlanWorkload(
        example=_labelled_answer if is_unpaired else _pair,
        objective_for=lambda _: Preference(job.preference),
        max_length=max_length,
        pair_length=None if is_unpaired else 2 * max_length - 1,
        predicts_tokens=True,
        positions=position_limit(config),
        is_extensible=is_extensible(config),
    )


def _pair(length: int) -> dict[str, Any]:
    """The shortest prompt is the worst case: the least is shared, and the most tokens are scored."""
    chosen, rejected = length // 2, max((length - 1) // 2, 1)
    return {"prompt_ids": _tokens(1), "chosen_ids": _tokens(chosen), "rejected_ids": _tokens(rejected)}


def _labelled_answer(length: int) -> dict[str, Any]:
    return {"prompt_ids": _tokens(1), "completion_ids": _tokens(length - 1), "label": True}


def _tokens(count: int) -> torch.Tensor:
    return torch.full((count,), 5)
