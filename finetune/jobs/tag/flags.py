"""The flags of the token classification job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.options import check_options, option
from finetune.inputs.tag.options import TagDataOptions
from finetune.jobs.classifier_flags import ClassifierOptions, evaluate_each_epoch
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_files
from finetune.jobs.saved_predictions import split_to_predict
from finetune.jobs.target_options import GROUP
from finetune.modeling.options import ModelOptions

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class TagJob(TextJobFlags):
    """Fine-tune a model that tags words, as for named entities. With no model and no data named, do the sample run."""

    examples = """
        finetune tag --model_name_or_path google-bert/bert-base-cased \\
            --train_file train.conll --validation_file dev.conll --output_dir runs/entities
        deepspeed --module finetune.tag --deepspeed zero2 \\
            --model_name_or_path answerdotai/ModernBERT-large --train_file spans.jsonl
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "text_column", "label_column", "max_length"),
        *COMMON_TRAINING_FLAGS,
    )
    sample_task = "to find people, places and organisations in a small model-written data set"

    model: ModelOptions
    data: TagDataOptions
    classifier: ClassifierOptions
    return_entity_level_metrics: bool = option(
        False, "Also log each type's scores as metrics of their own, such as eval_PER_f1.", group=GROUP
    )
    do_predict: bool = option(
        False,
        "Write the test set's predicted tags to predictions.txt. With --dataset_name, that is its `test` split.",
        group=GROUP,
    )

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return evaluate_each_epoch(values) | split_to_predict(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            **sample_files("tag_{split}.jsonl", values),
            "learning_rate": 2e-3 if values.get("use_peft") else 4e-4,
            "global_batch_size": 4,
        }
