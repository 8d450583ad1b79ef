"""The reward modelling job's part of `finetune plan`."""

import torch
from torch import Tensor, nn

from finetune.inputs.pairs.examples import pair_max_length
from finetune.jobs.classify.plan import length_limit_for, skeleton_for
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.reward.flags import RewardJob
from finetune.jobs.reward.setup import objective_for
from finetune.modeling.loading import load_config
from finetune.modeling.reward_model import with_reward_head


def describe(job: RewardJob) -> tuple[nn.Module, PlanWorkload]:
    config = with_reward_head(load_config(job.model))
    model = skeleton_for(job.model, config)
    max_length = pair_max_length(job.data.max_length, length_limit_for(job.model, config))
    return model, PlanWorkload(
        example=_pair, objective_for=lambda _: objective_for(job), max_length=max_length, pair_length=2 * max_length
    )


def _pair(length: int) -> dict[str, Tensor]:
    chosen, rejected = torch.full((length,), 5).tensor_split(2)
    return {"chosen_ids": chosen, "rejected_ids": rejected}
