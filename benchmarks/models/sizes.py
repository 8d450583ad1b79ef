"""What each size in a config becomes in a tiny model, by the names that transformers' configs give it."""

VOCABULARY = 160
HIDDEN_SIZE = 64
HEADS = 4
HEAD_SIZE = 16
WINDOW = 8
"""Any length past which a model behaves otherwise: a window, a chunk, the top-k of a sparse attention."""
ROPE_THRESHOLD = 16

DEPTHS = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "layers",
    "depth",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "conf_num_hidden_layers",
    "num_blocks",
    "resampler_depth",
    "num_self_attends_per_block",
    "num_global_layers",
]


def _each(size: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), size)


SIZES = {
    **_each(
        VOCABULARY,
        """
        vocab_size vocab_size_per_layer_input unpadded_vocab_size entity_vocab_size shape_vocab_size
        pronunciation_vocab_size num_embeddings ngram_vocab_size_base encoder_hash_byte_group_vocab num_hash_buckets
        position_embedding_size""",
    ),
    **_each(
        128, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length mamba_d_ssm"
    ),
    **_each(
        96,
        """
        intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff d_inner dff dim_ff mlp_dim hidden_dim
        encoder_ffn_dim decoder_ffn_dim feed_forward_size dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size projection_intermediate_size alignment_intermediate_size""",
    ),
    **_each(
        HIDDEN_SIZE,
        """
        hidden_size d_model n_embd emb_dim embed_dim dim embedding_size input_embedding_size output_embedding_size
        out_hidden_size text_hidden_size encoder_hidden_size decoder_hidden_size backbone_hidden_size
        vision_hidden_size projector_hidden_size projection_dim output_dim output_proj_dims vision_output_dim
        mm_embed_dim hidden_size_global d_latents adapter_in_dim adapter_out_dim adapter_input_size
        projection_hidden_dim projection_hidden_size projector_input_dim projector_output_dim image_token_embed_dim
        image_text_hidden_size patch_embed_hidden_size prediction_head_size subpatch_hidden_size audio_embed_dim
        downsample_hidden_size ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels codebook_dim""",
    ),
    **_each(
        32,
        """
        moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size moe_hidden_size
        share_expert_dim q_lora_rank kv_lora_rank o_lora_rank hc_lowrank entity_emb_size shape_embed_dim
        pronunciation_embed_dim intra_bottleneck_size router_hidden_size base_channels latent_channels
        output_channels audio_vocab_size codebook_size""",
    ),
    **_each(
        HEAD_SIZE,
        """
        head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim v_head_dim index_head_dim indexer_head_dim mamba_head_dim
        query_pre_attn_scalar resampler_head_dim resampler_dim_head hidden_size_per_layer_input""",
    ),
    # With few heads, many of an indexer's scores are exactly zero, and the top-k among ties is arbitrary.
    **_each(24, "index_n_heads indexer_n_heads index_num_heads"),
    **_each(ROPE_THRESHOLD, "original_max_position_embeddings floor_scale log_scaling_n_floor rel_extent"),
    **_each(
        WINDOW,
        """
        sliding_window sliding_window_size attention_window attention_window_size attention_chunk_size
        local_attention local_attention_window_len keep_window_size index_topk indexer_budget chunk_size
        mamba_chunk_size block_size index_block_size index_pool_size local_attn_chunk_length
        local_transformer_stride""",
    ),
    **_each(
        8,
        """
        qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads n_mamba_heads xpath_unit_hidden_size laurel_rank adapter_rank loop_gate_rank""",
    ),
    **_each(
        HEADS,
        """
        num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads conf_num_attention_heads
        num_attention_heads_per_layer linear_num_heads linear_num_value_heads resampler_n_heads resampler_heads""",
    ),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_each(
        2,
        """
        num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok top_k_experts moe_k
        moe_topk n_group n_groups o_groups attn_layer_period global_attn_every_n_layers
        global_attention_every_n_layers no_rope_layer_interval sliding_window_pattern layer_group_size
        hc_sinkhorn_iters index_kpool index_compression indexer_compress_ratio index_num_local_tokens
        index_num_sink_tokens index_topk_blocks n_layers_per_attn_res_block heads_per_ngram split_ngram_parts
        num_codebooks""",
    ),
    **_each(1, "topk_group n_shared_experts first_k_dense_replace num_dense_layers attn_layer_offset"),
    **_each(1, "max_window_layers num_res_blocks"),
}
