"""The vision job's part of `finetune plan`."""

from dataclasses import replace

import torch
from torch import nn

from engines.errors import UsageError
from engines.objectives.classification.objective import Classification
from finetune.jobs.interfaces import PlanWorkload
from finetune.jobs.vision.flags import VisionJob
from finetune.jobs.vision.setup import stored_model


def describe(job: VisionJob) -> tuple[nn.Module, PlanWorkload]:
    options, stored = job.model, stored_model(job.model)
    model = replace(stored, image_size=options.image_size or stored.image_size, head_only=options.head_only)
    if error := model.size_error():
        raise UsageError(f"--image_size {options.image_size} does not suit this model: {error}.")
    shape = tuple(model.preprocessing["input_size"])
    module = model.handle(seed=0).model
    return module, PlanWorkload(
        example=lambda _: (torch.zeros(shape), 0),
        objective_for=Classification,
        image_shape=shape,
    )
