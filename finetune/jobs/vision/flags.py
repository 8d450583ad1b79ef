"""The flags of the image-classification job."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import Settings
from finetune.flags import parsing
from finetune.inputs.images.options import Augmentation, ImageDataOptions
from finetune.jobs.classifier_flags import GoalOptions
from finetune.jobs.samples import sample_path
from finetune.modeling.options import AdapterOptions

SAMPLE_MODEL = "timm/resnet18.a1_in1k"

_DATA_FLAGS = {"data_dir", "train_file", "validation_file", "test_file"}


@dataclass(frozen=True, kw_only=True)
class ImageModelOptions:
    model_name_or_path: str | None = option(
        None, "A timm model: its name, such as resnet50.a1_in1k, its name on the hub, or a folder.", group="model"
    )
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.", group="model")
    cache_dir: str | None = option(
        None, "Where downloads and the check of the pictures are kept. Default: Hugging Face's cache.", group="model"
    )
    image_size: int | None = option(
        None,
        "The side of the square that the model sees, in pixels. Default: the model's own.",
        group="model",
        aliases=("img_size",),
        at_least=1,
        at_most=16_384,
    )
    head_only: bool = option(False, "Freeze all but the classifier.", group="model")
    freeze_batch_norm: bool | None = option(
        None,
        "Have BatchNorm keep the pretrained statistics, so that the result does not depend on the layout. "
        "Default: on with head_only.",
        group="model",
    )

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class VisionJob:
    """Fine-tune a timm image model. With no model and no data named, do the sample run.

    With validation data, each epoch is evaluated and the most accurate model becomes the final one, unless
    --eval_strategy, --metric_for_best_model or --load_best_model_at_end say otherwise.
    """

    model: ImageModelOptions
    data: ImageDataOptions
    augmentation: Augmentation
    adapters: AdapterOptions
    goal: GoalOptions
    training: Settings
    is_sample: bool = False

    def __post_init__(self) -> None:
        if self.model.head_only and self.adapters.use_peft:
            raise UsageError("--head_only and --use_peft both say what trains. Choose one.")


Job = TypeVar("Job", bound=VisionJob)


def parse_vision_job(job: type[Job], argv: Sequence[str], prog: str) -> Job:
    """`job` is `VisionJob`, or a subclass with a command's own flags. It may name data and no model."""
    given = parsing.given(job, argv, prog=prog).values
    defaults: dict[str, Any] = {} if "eval_steps" in given else {"eval_strategy": "epoch"}
    if given.keys() & _DATA_FLAGS:
        return parsing.parse(job, argv, prog=prog, defaults=defaults)
    if "model_name_or_path" in given:
        raise UsageError("a model is named, but no pictures for it. Pass --data_dir or --train_file.")
    defaults |= {
        "model_name_or_path": SAMPLE_MODEL,
        "data_dir": str(sample_path("shapes")),
        "image_size": 64,
        "learning_rate": 1e-3,
        "num_train_epochs": 8.0,
    }
    if not given.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        defaults["global_batch_size"] = 16
    return dataclasses.replace(parsing.parse(job, argv, prog=prog, defaults=defaults), is_sample=True)
