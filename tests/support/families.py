"""Tiny models of the families whose layers are not all plain, with weights large enough to show an error."""

import torch
import transformers

from tests.support import tiny

_TEXT = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
_ATTENTION = {**_TEXT, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 64}
_EXPERTS = {**_ATTENTION, "num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {**_ATTENTION, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_MAMBA2_LAYERS = {**_ATTENTION, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
CONFIGS = {
    "mamba2": {**_TEXT, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "mamba": {**_TEXT, "state_size": 4},
    "falcon_mamba": {**_TEXT, "state_size": 4},
    "jamba": {**_ATTENTION, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "bamba": {**_MAMBA2_LAYERS, "attn_layer_indices": [1]},
    "falcon": {**_TEXT, "num_attention_heads": 4},
    "llama4_text": {**_EXPERTS, "intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "gemma3n_text": {
        **_ATTENTION,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 4,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0, 0.0],
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4_text": {**_ATTENTION, "vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4},
    "gemma3": {
        "text_config": _ATTENTION,
        "vision_config": {**_TOWER, "image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 1,
    },
    "big_bird": {**_ATTENTION, "is_decoder": True, "attention_type": "original_full", "sep_token_id": 256},
    "zamba2": {
        **_TEXT,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "num_attention_heads": 4,
        "adapter_rank": 4,
        "mamba_d_state": 4,
        "chunk_size": 8,
    },
    "laguna": {**_QWEN, "shared_expert_intermediate_size": 64},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "qwen3_moe": _QWEN,
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 64},
}


def save(folder, family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    model.to(dtype).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder
