"""A reward model as the flags name it: a sequence classifier with one output, whose config says what it is."""

import copy
from typing import Any

from engines import Pretrained
from finetune.modeling.architectures import WrongModel
from finetune.modeling.classifier import TrainedHead
from finetune.modeling.options import CONFIG_RECORD, REWARD_OBJECTIVE, ModelOptions
from finetune.modeling.sources import grow_vocabulary
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

_LABEL = "reward"


def reward_source(options: ModelOptions, config: Any, tokenizer: Any, max_length: int) -> Pretrained:
    """Return the model to train. A head with one output is kept, and any other is replaced."""
    config = with_reward_head(config)
    setattr(config, CONFIG_RECORD, {"objective": REWARD_OBJECTIVE, "max_length": max_length})
    # A decoder reads the last token that is not its config's padding, so the tokenizer must pad with that one.
    if TrainedHead.of(config) is None and tokenizer.pad_token_id is not None:
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
    grow_vocabulary(config, tokenizer)
    return SEQUENCE_CLASSIFICATION.source(options, config, tokenizer)


def with_reward_head(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.id2label, config.label2id = {0: _LABEL}, {_LABEL: 0}
    config.problem_type = "regression"
    return config


def trained_max_length(config: Any) -> int | None:
    """Return the --max_length of a reward model that was trained here, and None for any other model."""
    record = getattr(config, CONFIG_RECORD, {})
    is_reward_model = record.get("objective") == REWARD_OBJECTIVE and TrainedHead.of(config) is not None
    return record["max_length"] if is_reward_model else None


def check_has_one_output(options: ModelOptions, config: Any) -> None:
    head = TrainedHead.of(config)
    if head is None or len(head.names) != 1:
        has = "no head" if head is None else f"{len(head.names)} outputs, not one"
        raise WrongModel(
            f"{options.model_name_or_path} is not a reward model: it has {has}. Train it first, on --train_file.",
            config,
        )
