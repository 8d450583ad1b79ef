"""The flags of the image-classification job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.errors import UsageError
from engines.options import check_options, option
from finetune.inputs.images.options import Augmentation, ImageDataOptions
from finetune.jobs.classifier_flags import ClassifierOptions, evaluate_each_epoch
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, JobFlags
from finetune.jobs.samples import sample_path

SAMPLE_MODEL = "timm/resnet18.a1_in1k"


@dataclass(frozen=True, kw_only=True)
class ImageModelOptions:
    model_name_or_path: str | None = option(
        None, "A timm model: its name, such as resnet50.a1_in1k, its name on the hub, or a folder.", group="model"
    )
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.", group="model")
    cache_dir: str | None = option(
        None, "Where downloads and image checks are cached. Default: Hugging Face's cache.", group="model"
    )
    image_size: int | None = option(
        None,
        "The height and width of the model's input, in pixels. Default: the model's own.",
        group="model",
        aliases=("img_size",),
        at_least=1,
        at_most=16_384,
    )
    head_only: bool = option(False, "Freeze everything but the classifier head.", group="model")
    freeze_batch_norm: bool | None = option(
        None,
        "Keep BatchNorm's pretrained running statistics, so that the result does not depend on the layout. "
        "Default: on with --head_only.",
        group="model",
    )

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class VisionJob(JobFlags):
    """Fine-tune a timm image model. With no model and no data named, do the sample run.

    With validation data, the model is evaluated after each epoch and the most accurate one is kept, unless
    --eval_strategy, --metric_for_best_model or --load_best_model_at_end say otherwise.
    """

    examples = """
        finetune vision --model_name_or_path resnet50.a1_in1k --data_dir images \\
            --learning_rate 1e-3 --output_dir runs/images
        deepspeed --module finetune.vision --deepspeed zero2 \\
            --model_name_or_path vit_base_patch16_224 --train_file train.txt
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "data_dir", "train_file", "validation_split_percentage", "image_size", "head_only"),
        *COMMON_TRAINING_FLAGS,
    )
    data_flags = ("data_dir", "train_file")
    sample_task = "to tell three shapes apart, from a few images that a script drew"

    model: ImageModelOptions
    data: ImageDataOptions
    augmentation: Augmentation
    classifier: ClassifierOptions

    def __post_init__(self) -> None:
        if self.model.head_only and self.adapters.use_peft:
            raise UsageError("--head_only and --use_peft both say what trains. Choose one.")

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return evaluate_each_epoch(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            "data_dir": str(sample_path("shapes")),
            "image_size": 64,
            "learning_rate": 1e-3,
            "num_train_epochs": 8.0,
            "global_batch_size": 16,
        }
