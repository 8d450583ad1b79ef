"""What the vision job works out from its flags, its model and its pictures together."""

import logging
import math
from dataclasses import replace
from typing import get_args

import torch

from engines import Settings, UsageError
from engines.distributed import world
from engines.settings import origin_of
from finetune.inputs.images.corpus import ImageCorpus
from finetune.inputs.images.dataset import ImageDataset
from finetune.inputs.images.options import Augmentation
from finetune.inputs.images.workers import default_workers
from finetune.inputs.options import SplitName
from finetune.jobs.vision.flags import ImageModelOptions, VisionJob
from finetune.modeling import channels_last
from finetune.modeling.image_model import ImageModel

logger = logging.getLogger(__name__)


def announce_sample(job: VisionJob) -> None:
    logger.info(
        "This is the sample run: %s learns to tell three shapes apart, from a few pictures that a script drew. "
        "For a run of your own, pass --model_name_or_path and --data_dir.",
        job.model.model_name_or_path,
    )


def fitted_to(stored: ImageModel, corpus: ImageCorpus, options: ImageModelOptions) -> ImageModel:
    name, is_same = options.model_name_or_path, corpus.class_names == stored.class_names
    if "train" not in corpus.sets and not is_same:
        raise UsageError(f"{name} has no head for these classes, in this order, so it cannot be scored. Fine-tune it.")
    if stored.adapter_folder is not None and (options.head_only or not is_same):
        raise UsageError(
            f"{name} is an adapter, which can go on training only as it did, on the same classes. "
            f"Merge it first (finetune export {name} --merge --output_dir OUT), and name that folder."
        )
    model = replace(
        stored,
        class_names=corpus.class_names,
        first_class_number=corpus.first_class_number,
        image_size=options.image_size or stored.image_size,
        head_only=options.head_only,
        freeze_batch_norm=options.head_only if options.freeze_batch_norm is None else options.freeze_batch_norm,
    )
    # A few models cannot run without their weights at any size, and then nothing is known.
    if options.image_size and (fault := model.size_fault()) and not stored.size_fault():
        raise UsageError(f"--image_size {options.image_size} does not fit {name}: {fault}. Choose another.")
    _, height, width = model.preprocessing["input_size"]
    head = "its own head" if is_same else "a new head"
    logger.info("%s sees pictures at %dx%d, with %s for %d classes.", name, width, height, head, len(model.class_names))
    return model


def tuned_for_device(job: VisionJob, model: ImageModel) -> tuple[VisionJob, ImageModel]:
    """Collective. A GPU would wait for images to be decoded, and for cuDNN to transpose them at each convolution."""
    settings, ranks = job.training, world.launched(job.training.ddp_timeout)
    if not _has_gpu(ranks):
        return job, model
    size = model.preprocessing["input_size"]
    if not origin_of(settings, "dataloader_num_workers"):
        workers = default_workers(settings, ranks, torch.float32.itemsize * math.prod(size))
        job = replace(job, training=replace(settings, dataloader_num_workers=workers))
    is_fp32 = settings.bf16 is False and not settings.fp16
    if is_fp32 and not settings.tf32:
        return job, model
    if reason := channels_last.reason_against(model.skeleton, size):
        logger.info("The channels-last memory format is off, since the model fails a trial with it: %s.", reason)
    return job, replace(model, channels_last=reason is None)


def _has_gpu(ranks: world.World) -> bool:
    return ranks.device.type == "cuda"


def datasets_for(corpus: ImageCorpus, model: ImageModel, augmentation: Augmentation) -> list[ImageDataset | None]:
    """For training, validation and test. Only the first is augmented."""

    def dataset(split: SplitName) -> ImageDataset:
        varied = augmentation if split == "train" else None
        return ImageDataset(corpus.sets[split], corpus.class_names, model.preprocessing, varied)

    return [dataset(split) if split in corpus.sets else None for split in get_args(SplitName)]


def settings_for(job: VisionJob, corpus: ImageCorpus) -> Settings:
    """The model that was most accurate on the validation data becomes the final one, unless the user says otherwise."""
    settings = job.training
    if "validation" not in corpus.sets:
        logger.info("With no validation data, the last model is the final one (--validation_split_percentage).")
        return settings
    is_loaded = settings.load_best_model_at_end or not origin_of(settings, "load_best_model_at_end")
    metric = settings.metric_for_best_model or "accuracy"
    return replace(settings, load_best_model_at_end=is_loaded, metric_for_best_model=metric)
