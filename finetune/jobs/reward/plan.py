"""The reward modelling job's part of `finetune plan`."""

import torch
from torch import Tensor, nn

from engines.models.rope_config import is_dynamic
from finetune.inputs.pairs.examples import pair_max_length
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.plan_lengths import length_limit_for
from finetune.jobs.reward.flags import RewardJob
from finetune.jobs.reward.setup import objective_for
from finetune.modeling.reward_model import with_reward_head
from finetune.modeling.rope import is_extensible, length_limit, load_extended_config
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION


def describe(job: RewardJob) -> tuple[nn.Module, PlanWorkload]:
    config = with_reward_head(load_extended_config(job.model, job.rope, job.data.max_length))
    model = SEQUENCE_CLASSIFICATION.skeleton(job.model, config)
    is_extended = job.rope.parameters() or (job.data.max_length and is_dynamic(config))
    limit = length_limit(config, job.data.max_length) if is_extended else length_limit_for(job.model, config)
    max_length = pair_max_length(job.data.max_length, limit)
    return model, PlanWorkload(
        example=_pair,
        objective_for=lambda _: objective_for(job),
        max_length=max_length,
        pair_length=2 * max_length,
        positions=limit,
        is_extensible=is_extensible(config),
    )


def _pair(length: int) -> dict[str, Tensor]:
    chosen, rejected = torch.full((length,), 5).tensor_split(2)
    return {"chosen_ids": chosen, "rejected_ids": rejected}
