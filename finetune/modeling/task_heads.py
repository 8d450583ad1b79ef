"""A transformers model with a task's head, as the flags name it, ready for an engine to load."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from engines import Pretrained, UsageError
from engines.models.pretrained import skeleton_of
from finetune.modeling.architectures import WrongModel, names_head
from finetune.modeling.options import CONFIG_RECORD, ModelOptions
from finetune.modeling.sources import grow_vocabulary, pretrained


@dataclass(frozen=True)
class TaskHead:
    auto_class: Any
    mapping: Any
    """The config classes for which transformers has this head."""
    noun: str
    """What messages call a model with this head."""
    example_model: str

    def can_build(self, config: Any) -> bool:
        """Whether this kind of model can be given the head. `config` is None for a model of another library."""
        is_custom = self.auto_class.__name__ in getattr(config, "auto_map", {})
        return is_custom or type(config) in self.mapping

    def is_in(self, config: Any) -> bool:
        """Whether the model was saved with this head."""
        return names_head(config.architectures, self.auto_class.__name__.removeprefix("AutoModelFor"))

    def check_architecture(self, options: ModelOptions, config: Any) -> None:
        if not self.can_build(config):
            raise WrongModel(
                f"{options.model_name_or_path} is a {config.model_type} model, for which transformers has no "
                f"{self.noun}. Name a model such as {self.example_model}.",
                config,
            )

    def check_trained(self, options: ModelOptions, config: Any) -> None:
        if not self.is_in(config):
            raise WrongModel(
                f"{options.model_name_or_path} is not a trained {self.noun}: it has no such head. Fine-tune it first, "
                "on --train_file.",
                config,
            )

    def for_training(
        self,
        options: ModelOptions,
        config: Any,
        tokenizer: Any,
        *,
        record: Mapping[str, Any],
        labels: Sequence[str] | None = None,
    ) -> Pretrained:
        """Return the model to train, with an embedding for every token and an output for each of `labels`.

        Its config keeps `record`, which says how the data was read, in place of the base model's.
        """
        config = copy.deepcopy(config)
        if labels is not None:
            config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
        setattr(config, CONFIG_RECORD, dict(record))
        grow_vocabulary(config, tokenizer)
        return self.source(options, config, tokenizer)

    def source(self, options: ModelOptions, config: Any, tokenizer: Any) -> Pretrained:
        """Return the model with a padding token. A decoder needs one to find a text's end, and many ship without."""
        text_config = config.get_text_config()
        if options.eos_token:
            text_config.eos_token_id = tokenizer.eos_token_id
        if options.pad_token or getattr(text_config, "pad_token_id", None) is None:
            padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
            if padding is None:
                name = options.model_name_or_path
                raise UsageError(f"the tokenizer of {name} has no padding token and no end token.")
            text_config.pad_token_id = padding
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token_id = text_config.pad_token_id
        return pretrained(options, auto_class=self.auto_class, config=config)

    def skeleton(self, options: ModelOptions, config: Any) -> nn.Module:
        """Return the model on the meta device. It needs neither the weights nor the tokenizer."""
        self.check_architecture(options, config)
        text_config = config.get_text_config()
        text_config.pad_token_id = getattr(text_config, "pad_token_id", None) or 0
        return skeleton_of(pretrained(options, auto_class=self.auto_class, config=config))

    def record_in(self, config: Any) -> Mapping[str, Any]:
        """Return the `record` that the model was trained with. Empty if it has another head, or another tool's."""
        return getattr(config, CONFIG_RECORD, {}) if self.is_in(config) else {}


SEQUENCE_CLASSIFICATION = TaskHead(
    transformers.AutoModelForSequenceClassification,
    transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "sequence classifier",
    "google-bert/bert-base-uncased",
)
TOKEN_CLASSIFICATION = TaskHead(
    transformers.AutoModelForTokenClassification,
    transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "token classifier",
    "google-bert/bert-base-cased",
)
QUESTION_ANSWERING = TaskHead(
    transformers.AutoModelForQuestionAnswering,
    transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "question answering model",
    "google-bert/bert-base-uncased",
)
MASKED_LM = TaskHead(
    transformers.AutoModelForMaskedLM,
    transformers.MODEL_FOR_MASKED_LM_MAPPING,
    "masked language model",
    "google-bert/bert-base-uncased",
)
SEQ2SEQ_LM = TaskHead(
    transformers.AutoModelForSeq2SeqLM,
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "sequence-to-sequence model",
    "google-t5/t5-small",
)
