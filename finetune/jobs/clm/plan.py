"""The causal-LM job's part of `finetune plan`."""

import torch
from torch import nn
from transformers import GenerationConfig

from engines.models.pretrained import skeleton_of
from engines.objectives.causal_lm.objective import CausalLM
from finetune.inputs.clm.examples import clm_max_length
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.interfaces import PlanWorkload
from finetune.modeling.causal_lm import check_causal_lm
from finetune.modeling.loading import load_config, position_limit
from finetune.modeling.sources import pretrained


def describe(job: ClmJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    check_causal_lm(job.model, config)
    model = skeleton_of(pretrained(job.model, config=config, generation_config=GenerationConfig()))
    return model, clm_workload(clm_max_length(job.data.max_length, position_limit(config)))


def clm_workload(max_length: int) -> PlanWorkload:
    return PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5)},
        objective_for=lambda _: CausalLM(),
        max_length=max_length,
        predicts_tokens=True,
    )
