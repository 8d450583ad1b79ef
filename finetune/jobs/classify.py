"""The flags of the sequence-classification job."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from engines.errors import UsageError
from engines.settings import Settings
from finetune import flags
from finetune.inputs.classify.options import ClassifyDataOptions
from finetune.modeling.options import ModelOptions
from finetune.samples import sample_path

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_DATA_FLAGS = {"train_file", "validation_file", "test_file", "dataset_name", "task_name", "data_dir"}


@dataclass(frozen=True, kw_only=True)
class ClassifyJob:
    """Fine-tune a sequence classifier. With no model and no data named, do the sample run."""

    model: ModelOptions
    data: ClassifyDataOptions
    training: Settings
    is_sample: bool = False


Job = TypeVar("Job", bound=ClassifyJob)


def parse_classify_job(job: type[Job], argv: Sequence[str], prog: str) -> Job:
    """`job` is `ClassifyJob`, or a subclass with a command's own flags. It may name data and no model."""
    given, _ = flags.given(job, argv, prog=prog)
    if given.keys() & _DATA_FLAGS:
        return flags.parse(job, argv, prog=prog)
    if "model_name_or_path" in given:
        raise UsageError("a model is named, but no data for it. Pass --train_file, --dataset_name or --task_name.")
    sample: dict[str, Any] = {
        "model_name_or_path": SAMPLE_MODEL,
        "train_file": (str(sample_path("classify_train.csv")),),
    }
    if "validation_split_percentage" not in given:
        sample["validation_file"] = (str(sample_path("classify_validation.csv")),)
    return dataclasses.replace(flags.parse(job, argv, prog=prog, defaults=sample), is_sample=True)
