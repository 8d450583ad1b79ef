"""The sequence-to-sequence job's part of `finetune plan`."""

from typing import Any

import torch
from torch import nn

from engines.objectives.seq2seq.objective import Seq2Seq
from finetune.inputs.seq2seq.examples import stack_positions
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.seq2seq.flags import Seq2SeqJob
from finetune.jobs.seq2seq.setup import max_lengths
from finetune.modeling.loading import load_config
from finetune.modeling.seq2seq import check_seq2seq
from finetune.modeling.task_heads import SEQ2SEQ_LM


def describe(job: Seq2SeqJob) -> tuple[nn.Module, PlanWorkload]:
    """The plan's `max_length` is that of a source. Each comes with a target as long, up to --max_target_length."""
    config = load_config(job.model)
    check_seq2seq(job.model, config)
    longest = max_lengths(job, config)

    def example(length: int) -> dict[str, Any]:
        target = min(length // 2, longest.target)
        return {"input_ids": torch.full((length - target,), 5), "labels": torch.full((target,), 5)}

    return SEQ2SEQ_LM.skeleton(job.model, config), PlanWorkload(
        example=example,
        objective_for=lambda _: Seq2Seq(job.label_smoothing_factor),
        max_length=longest.source,
        target_length=longest.target,
        predicts_tokens=True,
        positions=stack_positions(config, "encoder"),
    )
