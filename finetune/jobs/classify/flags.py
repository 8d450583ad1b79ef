"""The flags of the text classification job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.jobs.classifier_flags import ClassifierOptions, evaluate_each_epoch
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, JobFlags
from finetune.jobs.samples import sample_files
from finetune.modeling.options import ModelOptions

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class ClassifyJob(JobFlags):
    """Fine-tune a text classifier or regressor. With no model and no data named, do the sample run."""

    examples = """
        finetune classify --model_name_or_path google-bert/bert-base-uncased \\
            --train_file tickets.csv --text_columns body --label_column team
        deepspeed --module finetune.classify --deepspeed zero2 \\
            --model_name_or_path FacebookAI/roberta-base --task_name mrpc
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "text_columns", "label_column", "max_length"),
        *COMMON_TRAINING_FLAGS,
    )
    data_flags = ("train_file", "dataset_name", "task_name")
    sample_task = "to classify support tickets from a small model-written data set"

    model: ModelOptions
    data: ClassifyDataOptions
    classifier: ClassifierOptions

    @classmethod
    def names_data(cls, values: Mapping[str, Any]) -> bool:
        return super().names_data(values) or "data_dir" in values

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return evaluate_each_epoch(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            **sample_files("classify_{split}.csv", values),
            "learning_rate": 1e-3 if values.get("use_peft") else 2e-4,
            "global_batch_size": 8,
        }
