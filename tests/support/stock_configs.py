"""Tiny configs of model families that have no entry of ours."""

import transformers

from tests.support import tiny

SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = WINDOW | {"global_head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY}
DENSE = {
    "gemma": {"num_key_value_heads": 1},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW,
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 0},
    "phi": {},
    "phi3": {},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layers": [1, 0]},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 8}


def config_of(model_type, **changes):
    return transformers.AutoConfig.for_model(model_type, **SIZES | DENSE.get(model_type, {}) | changes)
