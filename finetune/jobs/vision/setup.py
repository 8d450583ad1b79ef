"""The vision job's data, model and settings, from its flags."""

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from engines import Settings, UsageError
from engines.data.mixture import Mixture
from engines.distributed import world
from engines.settings import origin_of
from finetune.inputs.images.corpus import ImageCorpus, ImageSet, load_corpus
from finetune.inputs.images.dataset import ImageDataset
from finetune.inputs.images.options import Augmentation
from finetune.inputs.images.workers import default_workers
from finetune.inputs.labels.class_names import MODEL, ClassNames
from finetune.inputs.mixing import Evaluated, joined, joined_by_source, mixed
from finetune.inputs.options import SplitName
from finetune.jobs.vision.flags import ImageModelOptions, VisionJob
from finetune.modeling import channels_last
from finetune.modeling.image_model import ImageModel, is_image_model
from finetune.modeling.options import ModelOptions

logger = logging.getLogger(__name__)


def handles(name: str, config: Any) -> bool:
    if config is None:
        # timm has model names and configs of its own.
        return is_image_model(name)
    return config.model_type == "timm_wrapper"


def stored_model(options: ImageModelOptions | ModelOptions) -> ImageModel:
    name = options.model_name_or_path or ""
    return ImageModel.named(name, revision=options.model_revision, cache_dir=options.cache_dir)


def corpus_for(job: VisionJob, stored: ImageModel) -> ImageCorpus:
    return load_corpus(
        job.data,
        trains=job.classifier.do_train,
        of_model=ClassNames(stored.class_names, MODEL, stored.first_class_number),
        cache_dir=job.model.cache_dir,
        seed=job.training.seed,
    )


def model_for(stored: ImageModel, corpus: ImageCorpus, options: ImageModelOptions) -> ImageModel:
    """Return the stored model with a head for the data's classes, at the requested image size."""
    name, has_same_classes = options.model_name_or_path, corpus.class_names == stored.class_names
    if "train" not in corpus.sets and not has_same_classes:
        raise UsageError(f"{name} has no head for these classes, in this order, to evaluate with. Fine-tune it.")
    if stored.adapter_folder is not None and (options.head_only or not has_same_classes):
        raise UsageError(
            f"{name} is an adapter, which can continue training only as before, on the same classes. "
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
    # A few models fail on the meta device at any size, and for those the check proves nothing.
    if options.image_size and (error := model.size_error()) and not stored.size_error():
        raise UsageError(f"--image_size {options.image_size} does not fit {name}: {error}. Choose another.")
    _, height, width = model.preprocessing["input_size"]
    head = "its own head" if has_same_classes else "a new head"
    logger.info("%s takes images at %dx%d, with %s for %d classes.", name, width, height, head, len(model.class_names))
    return model


def tuned_for_device(job: VisionJob, model: ImageModel) -> tuple[VisionJob, ImageModel]:
    """Collective. On a GPU, decode images in workers and use channels-last, which saves cuDNN's transposes."""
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


def datasets_for(
    corpus: ImageCorpus, model: ImageModel, augmentation: Augmentation
) -> list[ImageDataset | Mixture | None]:
    """Return the training, validation and test sets. Only the first is augmented."""

    def dataset(images: ImageSet, applied: Augmentation | None = None) -> ImageDataset:
        return ImageDataset(images, corpus.class_names, model.preprocessing, applied)

    def evaluated(split: SplitName) -> list[Evaluated[ImageDataset]]:
        own = corpus.by_source.get(split, [])
        return [Evaluated(source.name, dataset(images), sizes) for source, images, sizes in own]

    training = corpus.by_source.get("train", [])
    datasets = [dataset(each.images, augmentation) for each in training]
    train = mixed([each.source for each in training], datasets) if training else None
    return [train, joined(evaluated("validation")), joined_by_source(evaluated("test"))]


def settings_for(job: VisionJob, corpus: ImageCorpus) -> Settings:
    """By default, the model that was most accurate on the validation data becomes the final one."""
    settings = job.training
    if "validation" not in corpus.sets:
        logger.info("With no validation data, the last model is the final one (--validation_split_percentage).")
        return settings
    loads_best = settings.load_best_model_at_end or not origin_of(settings, "load_best_model_at_end")
    metric = settings.metric_for_best_model or "accuracy"
    return replace(settings, load_best_model_at_end=loads_best, metric_for_best_model=metric)
