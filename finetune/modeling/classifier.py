"""A sequence classifier as the flags name it, ready for an engine to load."""

import copy
import logging
from dataclasses import dataclass
from typing import Any, Self

from engines import Pretrained, UsageError
from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.classify.corpus import DataSchema
from finetune.inputs.classify.examples import ClassifyExamples
from finetune.inputs.labels.columns import Columns
from finetune.modeling.architectures import WrongModel
from finetune.modeling.options import CONFIG_RECORD, ModelOptions
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedHead:
    """What a classifier's config says of its task. Only a model that was trained here knows its columns and length."""

    problem_type: ProblemType
    names: tuple[str, ...]
    schema: DataSchema | None
    max_length: int | None

    @classmethod
    def of(cls, config: Any) -> Self | None:
        if not SEQUENCE_CLASSIFICATION.is_in(config):
            return None
        names = tuple(str(name) for _, name in sorted(config.id2label.items()))
        usual: ProblemType = "regression" if len(names) == 1 else "single_label_classification"
        problem_type = config.problem_type or usual
        record = getattr(config, CONFIG_RECORD, {})
        if "text_columns" not in record:
            return cls(problem_type, names, None, None)
        columns = Columns(tuple(map(tuple, record["text_columns"])), tuple(record["label_column"]))
        return cls(problem_type, names, DataSchema(columns, record["first_class_number"]), record["max_length"])

    @classmethod
    def required(cls, config: Any, name: str | None) -> Self:
        if (head := cls.of(config)) is None:
            raise WrongModel(
                f"{name} is not a trained classifier: it has no head. Fine-tune it first, on --train_file.", config
            )
        return head


def classifier_source(options: ModelOptions, config: Any, tokenizer: Any, examples: ClassifyExamples) -> Pretrained:
    """Return the model to train: its head has an output for each class, and its config stores their names."""
    earlier, config = TrainedHead.of(config), copy.deepcopy(config)
    names = examples.label_names or examples.schema.columns.labels
    if earlier is not None and len(earlier.names) == len(names) > 1 and earlier.names != names:
        logger.warning(
            "The head of %s was trained for %.100s, and is the starting point for %.100s, in that order.",
            *(options.model_name_or_path, ", ".join(earlier.names), ", ".join(names)),
        )
    config.problem_type = examples.problem_type
    (texts, labels), first = examples.schema
    record: dict[str, Any] = {"text_columns": texts, "label_column": labels, "first_class_number": first}
    record["max_length"] = examples.max_length
    return SEQUENCE_CLASSIFICATION.for_training(options, config, tokenizer, record=record, labels=names)


def check_head_fits(head: TrainedHead, examples: ClassifyExamples, name: str | None) -> None:
    """Check the head for evaluation. Classes with entirely different names, such as LABEL_0, match by number."""
    own, given = ([name.casefold() for name in names] for names in (head.names, examples.label_names))
    names_match = own == given or set(own).isdisjoint(given)
    if head.problem_type != examples.problem_type or len(head.names) != examples.num_labels or not names_match:
        raise UsageError(
            f"{name} was trained for {head.problem_type} ({', '.join(head.names):.200}), but the data is for "
            f"{examples.problem_type} ({', '.join(examples.label_names or examples.schema.columns.labels):.200})."
        )
