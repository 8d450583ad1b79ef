"""Turns the model flags of a text job into a source of weights."""

import logging
from typing import Any

from engines import Pretrained
from finetune.modeling.options import ModelOptions

logger = logging.getLogger(__name__)


def pretrained(options: ModelOptions, **keywords: Any) -> Pretrained:
    return Pretrained(
        options.model_name_or_path or "",
        revision=options.model_revision,
        cache_dir=options.cache_dir,
        trust_remote_code=options.trust_remote_code,
        attn_implementation=options.attn_implementation,
        **keywords,
    )


def grow_vocabulary(config: Any, tokenizer: Any) -> None:
    """Give the model an embedding for each of the tokenizer's tokens."""
    text_config = config.get_text_config()
    if len(tokenizer) > getattr(text_config, "vocab_size", len(tokenizer)):
        logger.info("The vocabulary grows from %d tokens to %d.", text_config.vocab_size, len(tokenizer))
        text_config.vocab_size = len(tokenizer)
