"""A causal language model as the flags name it, ready for an engine to load."""

from collections.abc import Sequence
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    GenerationConfig,
)

from engines import Pretrained
from engines.models.multimodal import is_multimodal
from engines.models.pretrained import skeleton_of
from finetune.modeling.architectures import WrongModel
from finetune.modeling.loading import eos_token_ids, load_generation_config
from finetune.modeling.options import ModelOptions
from finetune.modeling.sources import grow_vocabulary, pretrained


def causal_lm_source(options: ModelOptions, config: Any, tokenizer: Any, stop_token_ids: Sequence[int]) -> Pretrained:
    """Return the model, with an embedding for every token, and with `stop_token_ids` added to its end tokens."""
    check_causal_lm(options, config)
    if not _has_rows_for_placeholders(options, config, tokenizer):
        grow_vocabulary(config, tokenizer)
    if options.added_tokens or options.added_special_tokens:
        _predict_all_tokens(config.get_text_config(), len(tokenizer))
    generation = load_generation_config(options, config)
    named = [tokenizer.eos_token_id] if options.eos_token else []
    if named:
        config.get_text_config().eos_token_id = tokenizer.eos_token_id
    # Not in the model's config: there it would freeze that token's embedding, which may be the end token's.
    if options.pad_token:
        generation.pad_token_id = tokenizer.pad_token_id
    stops = list(dict.fromkeys([*named, *eos_token_ids(generation), *stop_token_ids]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else (stops or None)
    return pretrained(options, config=config, generation_config=generation)


def is_causal_lm(config: Any) -> bool:
    is_custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return not (is_encoder or config.is_encoder_decoder) and (is_custom or is_known)


def check_causal_lm(options: ModelOptions, config: Any) -> None:
    if not is_causal_lm(config):
        raise WrongModel(
            f"{options.model_name_or_path} is a {config.model_type} model, not a causal language model.", config
        )


def _predict_all_tokens(text_config: Any, size: int) -> None:
    """Some models have logits only for the first `unpadded_vocab_size` tokens."""
    if getattr(text_config, "unpadded_vocab_size", None):
        text_config.unpadded_vocab_size = max(text_config.unpadded_vocab_size, size)


def _has_rows_for_placeholders(options: ModelOptions, config: Any, tokenizer: Any) -> bool:
    """Whether all of the tokenizer's tokens have embeddings, although some, like `<|image|>`, lie past `vocab_size`."""
    if not is_multimodal(config) or options.added_tokens or options.added_special_tokens or options.tokenizer_name:
        return False
    if len(tokenizer) <= getattr(config.get_text_config(), "vocab_size", len(tokenizer)):
        return False
    model = skeleton_of(pretrained(options, config=config, generation_config=GenerationConfig()))
    return len(tokenizer) <= model.get_input_embeddings().num_embeddings
