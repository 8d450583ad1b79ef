"""A sequence classifier as the flags name it, ready for an engine to load."""

import copy
import logging
from dataclasses import dataclass
from typing import Any, Self

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from engines import Pretrained, UsageError
from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.classify.corpus import DataSchema
from finetune.inputs.classify.examples import ClassifyExamples
from finetune.inputs.labels.columns import Columns
from finetune.modeling.options import CONFIG_RECORD, ModelOptions
from finetune.modeling.sources import grow_vocabulary, pretrained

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
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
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
            raise UsageError(
                f"{name} is not a trained classifier: it has no head. Fine-tune it first, on --train_file."
            )
        return head


def check_architecture(options: ModelOptions, config: Any) -> None:
    is_custom = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if not is_custom and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UsageError(
            f"{options.model_name_or_path} is a {config.model_type} model, for which transformers has no sequence "
            "classifier. Name a text model such as google-bert/bert-base-uncased."
        )


def classifier_source(options: ModelOptions, config: Any, tokenizer: Any, examples: ClassifyExamples) -> Pretrained:
    """Return the model to train: its head has an output for each class, and its config stores their names."""
    earlier, config = TrainedHead.of(config), copy.deepcopy(config)
    names = examples.label_names or examples.schema.columns.labels
    if earlier is not None and len(earlier.names) == len(names) > 1 and earlier.names != names:
        logger.warning(
            "The head of %s was trained for %.100s, and is the starting point for %.100s, in that order.",
            *(options.model_name_or_path, ", ".join(earlier.names), ", ".join(names)),
        )
    config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
    config.problem_type = examples.problem_type
    (texts, labels), first = examples.schema
    record = {"text_columns": texts, "label_column": labels, "first_class_number": first}
    setattr(config, CONFIG_RECORD, record | {"max_length": examples.max_length})
    grow_vocabulary(config, tokenizer)
    return trained_source(options, config, tokenizer)


def trained_source(options: ModelOptions, config: Any, tokenizer: Any) -> Pretrained:
    """Return the model with a padding token. A decoder needs one to find a text's end, and many ship without."""
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        if tokenizer.pad_token_id is None and tokenizer.eos_token_id is None:
            raise UsageError(f"the tokenizer of {options.model_name_or_path} has no padding token and no end token.")
        text_config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = text_config.pad_token_id
    return pretrained(options, auto_class=AutoModelForSequenceClassification, config=config)


def check_head_fits(head: TrainedHead, examples: ClassifyExamples, name: str | None) -> None:
    """Check the head for evaluation. Classes with entirely different names, such as LABEL_0, match by number."""
    own, given = ([name.casefold() for name in names] for names in (head.names, examples.label_names))
    names_match = own == given or set(own).isdisjoint(given)
    if head.problem_type != examples.problem_type or len(head.names) != examples.num_labels or not names_match:
        raise UsageError(
            f"{name} was trained for {head.problem_type} ({', '.join(head.names):.200}), but the data is for "
            f"{examples.problem_type} ({', '.join(examples.label_names or examples.schema.columns.labels):.200})."
        )
