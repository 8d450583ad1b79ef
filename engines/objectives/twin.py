"""A narrow copy of a model, built from its config, on which a fast path is tried before it is trusted."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch

from engines.errors import UsageError
from engines.models import transformers_adapter

logger = logging.getLogger(__name__)

VOCABULARY = 128
_MOST_PARAMETERS = 200_000_000
_CEILINGS = {
    32: ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp", "hidden_dim"),
    16: ("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"),
    4: ("num_experts", "num_local_experts", "n_routed_experts", "sliding_window", "attention_chunk_size"),
    2: ("num_experts_per_tok",),
    1: ("n_group", "topk_group"),
    VOCABULARY: ("vocab_size", "vocab_size_per_layer_input"),
    VOCABULARY - 1: ("pad_token_id",),
}


def shrunken_twin(model: Any) -> Any:
    """Same class, same layers, in fp32 and evaluation mode; windows are so short that a few tokens exceed them."""
    config = copy.deepcopy(model.config)
    _shrink(config)
    if "flash" in transformers_adapter.attention_of(model):
        transformers_adapter.set_attention(config, "eager")
    with torch.device("meta"):
        if type(model)(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("its config could not be shrunk")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return type(model)(config).float().eval()


def is_allowed(flag: str, asked: bool | None, instead: str, objection: Callable[[], str | None]) -> bool:
    """Whether to take a fast path. If there is an objection, say so; or stop, if the path was asked for by name."""
    if asked is False:
        return False
    try:
        with torch.no_grad():
            reason = objection()
    except Exception as error:  # noqa: BLE001 - a model that fails the trial in any way takes the plain path
        cause = str(error).partition("\n")[0]
        reason = f"a trial on a small copy of the model failed ({type(error).__name__}: {cause})"
    if reason is not None and asked:
        raise UsageError(f"--{flag} cannot be used: {reason}. Leave the flag out, and {instead}.")
    if reason is not None:
        logger.warning("--%s is off, and %s: %s.", flag, instead, reason)
    return reason is None


def _shrink(config: Any) -> None:
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            _shrink(getattr(config, name))
    for ceiling, names in _CEILINGS.items():
        for name in names:
            if isinstance(value := getattr(config, name, None), int) and value > ceiling:
                setattr(config, name, ceiling)
    heads, width = getattr(config, "num_attention_heads", None), getattr(config, "hidden_size", None)
    if not isinstance(width, int) or width <= 128:
        return
    if not isinstance(heads, int):
        config.hidden_size = 128
        return
    # A head keeps its width, which rotary embeddings' settings depend on.
    if isinstance(shared := getattr(config, "num_key_value_heads", None), int):
        config.num_key_value_heads = 2 if shared == heads else 1
    config.num_attention_heads, config.hidden_size = 2, 2 * (width // heads)
