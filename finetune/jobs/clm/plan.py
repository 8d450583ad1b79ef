"""The causal-LM job's part of `finetune plan`."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from engines.models.pretrained import skeleton_of
from engines.models.rope_config import position_limit
from engines.objectives.causal_lm.objective import CausalLM
from finetune.inputs.clm.examples import clm_max_length
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.interfaces import PlanWorkload
from finetune.modeling.causal_lm import check_causal_lm
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope import is_extensible, length_limit, load_extended_config
from finetune.modeling.sources import pretrained


def describe(job: ClmJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_extended_config(job.model, job.rope, job.data.max_length)
    model = skeleton_for(job.model, config)
    workload = clm_workload(clm_max_length(job.data.max_length, length_limit(config, job.data.max_length)))
    return model, replace(workload, positions=position_limit(config), is_extensible=is_extensible(config))


def skeleton_for(options: ModelOptions, config: Any) -> nn.Module:
    check_causal_lm(options, config)
    return skeleton_of(pretrained(options, config=config, generation_config=GenerationConfig()))


def clm_workload(max_length: int) -> PlanWorkload:
    return PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5)},
        objective_for=lambda _: CausalLM(),
        max_length=max_length,
        predicts_tokens=True,
    )
