"""The question answering job's part of `finetune plan`."""

from typing import Any

import numpy as np
from torch import nn

from finetune.inputs.qa.encoding import Positions, as_example
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.plan_lengths import length_limit_for
from finetune.jobs.qa import setup
from finetune.jobs.qa.flags import QaJob
from finetune.modeling.loading import load_config
from finetune.modeling.task_heads import QUESTION_ANSWERING


def describe(job: QaJob) -> tuple[nn.Module, PlanWorkload]:
    config = load_config(job.model)
    config.num_labels = len(setup.OUTPUTS)
    limit = length_limit_for(job.model, config)
    return QUESTION_ANSWERING.skeleton(job.model, config), PlanWorkload(
        example=_window,
        objective_for=lambda _: setup.answer_rule(job.answers, config).objective(),
        max_length=setup.window_sizes(job.data, config, limit).max_length,
        positions=limit,
    )


def _window(length: int) -> dict[str, Any]:
    return as_example(np.full(length, 5), np.empty(0), Positions(0, length, 0, 0, 0))
