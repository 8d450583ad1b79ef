"""The flags of the sequence-classification job."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from engines.errors import UsageError
from engines.settings import Settings
from finetune.flags import parsing
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.jobs.classifier_flags import GoalOptions
from finetune.jobs.samples import sample_path
from finetune.modeling.options import AdapterOptions, ModelOptions

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_DATA_FLAGS = {"train_file", "validation_file", "test_file", "dataset_name", "task_name", "data_dir"}


@dataclass(frozen=True, kw_only=True)
class ClassifyJob:
    """Fine-tune a sequence classifier. With no model and no data named, do the sample run."""

    model: ModelOptions
    adapters: AdapterOptions
    data: ClassifyDataOptions
    goal: GoalOptions
    training: Settings
    is_sample: bool = False


Job = TypeVar("Job", bound=ClassifyJob)


def parse_classify_job(
    job: type[Job],
    argv: Sequence[str],
    prog: str,
    *,
    needs_model: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> Job:
    """`job` is `ClassifyJob`, or a subclass with a command's own flags."""
    given = parsing.given(job, argv, prog=prog).values
    has_model, has_data = "model_name_or_path" in given, bool(given.keys() & _DATA_FLAGS)
    if has_model and not has_data:
        raise UsageError("a model is named, but no data for it. Pass --train_file, --dataset_name or --task_name.")
    defaults = dict(defaults or {}) | ({} if "eval_steps" in given else {"eval_strategy": "epoch"})
    if has_data:
        parsed = parsing.parse(job, argv, prog=prog, defaults=defaults)
        if needs_model and not has_model:
            raise UsageError("data is named, but no model. Pass --model_name_or_path.")
        return parsed
    defaults |= {
        "model_name_or_path": SAMPLE_MODEL,
        "train_file": (str(sample_path("classify_train.csv")),),
        "learning_rate": 1e-3 if given.get("use_peft") else 2e-4,
    }
    if "validation_split_percentage" not in given:
        defaults["validation_file"] = (str(sample_path("classify_validation.csv")),)
    if not given.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        defaults["global_batch_size"] = 8
    return dataclasses.replace(parsing.parse(job, argv, prog=prog, defaults=defaults), is_sample=True)
