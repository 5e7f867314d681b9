"""The sizes of tiny models, and what single model types need besides."""


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# These replace any positive whole number of the same name in a default configuration.
SIZES = {
    **_all(160, "vocab_size encoder_vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size"),
    **_all(160, "vocab_size_per_layer_input entity_vocab_size unpadded_vocab_size"),
    **_all(64, "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size embedding_dim"),
    **_all(64, "projection_dim out_hidden_size output_hidden_size word_embed_proj_dim"),
    **_all(64, "encoder_hidden_size decoder_hidden_size cross_attention_hidden_size"),
    **_all(64, "pooler_hidden_size projection_size text_hidden_size vision_hidden_size"),
    **_all(64, "projector_hidden_size output_dim lru_width mamba_d_ssm attention_hidden_size"),
    **_all(32, "intermediate_size d_ff ffn_dim n_inner hidden_dim ffn_hidden_size dff mlp_dim"),
    **_all(32, "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size intermediate_size_mlp"),
    **_all(32, "shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_all(32, "moe_shared_expert_intermediate_size dense_intermediate_size dim_feedforward"),
    **_all(4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    **_all(4, "encoder_attention_heads decoder_attention_heads"),
    **_all(4, "encoder_num_attention_heads decoder_num_attention_heads"),
    **_all(4, "encoder_num_key_value_heads decoder_num_key_value_heads"),
    **_all(2, "num_key_value_heads num_global_key_value_heads num_kv_heads"),
    **_all(16, "head_dim d_kv d_head global_head_dim attention_head_dim kv_channels"),
    **_all(16, "q_lora_rank kv_lora_rank o_lora_rank v_head_dim qk_head_dim"),
    **_all(8, "qk_nope_head_dim qk_rope_head_dim rotary_dim hidden_size_per_layer_input"),
    **_all(5, "sliding_window attention_chunk_size sliding_window_size"),
    **_all(6, "local_attention"),
    # Experts.
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    **_all(1, "n_group topk_group first_k_dense_replace"),
    # Indexers, which must leave keys out.
    **_all(4, "index_topk index_n_heads index_num_heads"),
    **_all(16, "index_head_dim"),
    **_all(2, "index_block_size index_topk_blocks index_group_size"),
    # Recurrent layers.
    **_all(4, "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_dt_rank"),
    **_all(8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_all(8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    **_all(8, "mamba_n_heads mamba_num_heads"),
    **_all(16, "mamba_d_head mamba_head_dim"),
    **_all(1, "mamba_n_groups n_groups"),
    # Pictures.
    **_all(32, "image_size"),
    **_all(8, "patch_size num_queries"),
}

# These apply wherever a configuration of the type occurs, also inside another.
SETTINGS = {}
