"""Exceptions to the rules that make tiny models, by model type or by class."""

from typing import Any

from benchmarks.models.sizes import HEAD_SIZE, HEADS, HIDDEN_SIZE, SIZES, VOCABULARY, WINDOW

_HYBRID = ["linear_attention", "full_attention"]

_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [24, 20, 20]}
_HALF_ROTATED = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}}
_TEXT_ONLY_VOCABULARY = {"vocabulary_map": {"<image>": VOCABULARY - 1}}

FULL_SIZE: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "vision_use_head": False}},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": _TEXT_ONLY_VOCABULARY,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 500000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"num_experts_per_tok": 6, "mlp_layer_types": ["dense"] + ["sparse"] * 31},
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "moe_intermediate_size": 1408},
    "diffusion_gemma_text": {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
    "emu3": _TEXT_ONLY_VOCABULARY,
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32, "position_embedding_type": "rotary"},
    "funnel": {"pad_token_id": 0},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "glm46v": {"text_config": _HALF_ROTATED},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": _HALF_ROTATED,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": {"layer_types": _HYBRID * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _MROPE},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 30},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "paddleocr_vl_text": {"rope_parameters": _MROPE},
    "perception_lm": {"vision_config": {"architecture": "test_vit", "model_args": {"embed_dim": HIDDEN_SIZE}}},
    "phi3": {
        "max_position_embeddings": 131072,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48},
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 512},
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
}
"""Keywords for a default config that cannot run, or that lacks a feature of the published models."""

# The probe model keeps RoPE's real threshold, so its documents must fit below it, as they do in a published model.
_LONGROPE_THRESHOLD = 24
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": _LONGROPE_THRESHOLD,
    "short_factor": [1.0] * (HEAD_SIZE // 2),
    "long_factor": [4.0] * (HEAD_SIZE // 2),
}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_ALL_KEYS_SHARED = {"text_config": _SHARED_KEYS | {"num_kv_shared_layers": 4}}
_LATENT_ATTENTION = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim")
_TIMM_TOWER = {"architecture": "test_resnet", "model_args": None}
_SHARED_ATTENTION = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}

TINY: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": VOCABULARY - 64, "audio_token_offset": VOCABULARY - 32},
    "canine": {"downsampling_rate": 2},
    "dbrx": {"attn_config": {"rope_theta": 500000.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": WINDOW}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {f"swa_{name}": SIZES[name] for name in _LATENT_ATTENTION} | {"swa_num_key_value_heads": HEADS},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]},
    "fast_vlm": {"vision_config": {"hidden_size": HIDDEN_SIZE}},
    "florence_vision": {"embed_dim": [32] * 4, "depths": [1] * 4},
    "funnel": {"block_sizes": [1, 1]},
    "gemma3n_audio": {"vocab_size": 8, "vocab_offset": VOCABULARY - 8},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma3n_vision": _TIMM_TOWER | {"vocab_size": 8, "vocab_offset": VOCABULARY - 16},
    "gemma4_assistant": _ALL_KEYS_SHARED,
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 2 * HEAD_SIZE, "final_logit_softcapping": 3.0},
    "gemma4_unified_assistant": _ALL_KEYS_SHARED,
    "gemma4_unified_text": {"global_head_dim": 2 * HEAD_SIZE},
    "glm4v_moe_text": {"head_dim": HEAD_SIZE},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "inkling2_loop_text": {"num_hidden_layers": 6, "loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling_vision": {"patch_size": 2, "temporal_patch_size": 2},
    "janus_vqgan": {"channel_multiplier": [1, 1]},
    "kolibri1_1": {"index_num_heads": 2, "num_hidden_layers": 5, "layer_types": None, "kv_source_layers": None},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 2 * HIDDEN_SIZE // HEAD_SIZE},
    "minimax_m3_vl_text": {"index_n_heads": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "mllama_vision_model": {"image_size": 28},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "muse_spark_audio": {"hidden_sizes": [16, 16], "patch_sizes": [2, 2], "depths": [1, 1], "num_hidden_layers": 2},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "perception_lm": {"vision_config": {"architecture": "test_vit", "model_args": {"embed_dim": HIDDEN_SIZE}}},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": _LONGROPE_THRESHOLD},
    "qwen3_omni_moe_text": {"head_dim": HEAD_SIZE},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "timm_wrapper": _TIMM_TOWER,
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [32, 64]},
    "xlstm": {"hidden_size": 2 * HIDDEN_SIZE},
    "zamba": _SHARED_ATTENTION,
    "zamba2": _SHARED_ATTENTION,
}
"""Keywords of the tiny config."""

NOISE = {"DoryForCausalLM": 0.03}
"""The std of the noise on the weights, where the usual one makes plain PyTorch's own rounding exceed the tolerance."""

WITHOUT_REPEATED_TOKENS = ("DogeForCausalLM", "DogeForSequenceClassification")
"""Their sparse attention gives equal tokens equal scores, and the top-k among ties is arbitrary."""
