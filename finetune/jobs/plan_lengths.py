"""The lengths that `finetune plan` assumes for a job whose texts are by default as long as the model allows."""

import logging
from typing import Any

from engines.errors import UsageError
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.options import check_max_length
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.options import ModelOptions

logger = logging.getLogger(__name__)

_MAX_DEFAULT_LENGTH = 8192


def length_limit_for(options: ModelOptions, config: Any) -> int | None:
    try:
        tokenizer = load_tokenizer(options)
    except UsageError:
        # A config alone is enough for a plan.
        tokenizer = None
    return model_length_limit(config, tokenizer)


def planned_length(max_length: int | None, limit: int | None) -> int:
    if max_length:
        check_max_length(max_length, limit)
        return max_length
    if limit is not None and limit <= _MAX_DEFAULT_LENGTH:
        return limit
    logger.warning(
        "The job would keep longer texts, but the plan and its command truncate them at %d tokens. Pass --max_length.",
        _MAX_DEFAULT_LENGTH,
    )
    return _MAX_DEFAULT_LENGTH
