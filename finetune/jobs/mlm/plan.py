"""The masked-LM job's part of `finetune plan`."""

import numpy as np
import torch
from torch import nn

from engines.objectives.masked_lm.masking import Masking
from engines.objectives.masked_lm.objective import MaskedLM
from finetune.inputs.mlm.examples import mlm_max_length
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.mlm.flags import MlmJob
from finetune.jobs.mlm.setup import check_model
from finetune.jobs.plan_lengths import length_limit_for
from finetune.modeling.loading import load_config
from finetune.modeling.task_heads import MASKED_LM


def describe(job: MlmJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    check_model(job.model, config)
    limit = length_limit_for(job.model, config)
    # Memory depends only on how many tokens are chosen, so no tokenizer is needed.
    is_ordinary = np.ones(config.get_text_config().vocab_size, bool)
    masking = Masking(mask_id=5, is_ordinary=is_ordinary, probability=job.masking.mlm_probability)
    return MASKED_LM.skeleton(job.model, config), PlanWorkload(
        example=lambda length: {"input_ids": torch.full((length,), 5)},
        objective_for=lambda _: MaskedLM(masking),
        max_length=mlm_max_length(job.data.max_length, limit),
        positions=limit,
    )
