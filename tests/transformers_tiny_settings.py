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
    **_all(32, "shared_experts_intermediate_size share_expert_dim mlp_only_intermediate_size"),
    **_all(64, "audio_hidden_size condition_dim adapter_in_dim adapter_input_size moe_hidden_size"),
    **_all(5, "attention_window_size"),
    **_all(5, "sliding_window attention_chunk_size sliding_window_size"),
    **_all(6, "local_attention"),
    # Experts.
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    **_all(1, "n_group num_expert_group n_shared_experts topk_group first_k_dense_replace"),
    # Indexers, which must leave keys out.
    **_all(4, "index_topk index_n_heads index_num_heads"),
    **_all(16, "index_head_dim"),
    **_all(2, "index_block_size index_topk_blocks index_group_size index_kpool"),
    # Recurrent layers.
    **_all(4, "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_dt_rank"),
    **_all(8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_all(8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    **_all(8, "mamba_n_heads mamba_num_heads"),
    **_all(16, "mamba_d_head mamba_head_dim"),
    **_all(1, "mamba_n_groups n_groups"),
    # Pictures.
    **_all(32, "image_size crop_size"),
    **_all(2, "frames_per_clip"),
    **_all(32, "max_source_positions"),
    **_all(8, "patch_size num_queries"),
}

# Of those, the ones that some types leave unset, although their models need them.
UNSET = {"vocab_size", "head_dim", "num_key_value_heads", "n_group", "topk_group"}
UNSET |= {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "moe_intermediate_size"}


def _each(settings, types):
    return dict.fromkeys(types.split(), settings)


def _layers(*kinds, **settings):
    """Layers of these kinds of attention."""
    kinds = [f"{kind}_attention" for kind in kinds]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds), **settings}


def _sections(*sizes):
    return {"rope_parameters": {"mrope_section": list(sizes)}}


_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16]}
_RESNET |= {"depths": [1] * 4, "out_indices": [2, 3, 4]}
_SHARED_KV = _layers("sliding", "full", "sliding", "full", num_kv_shared_layers=2)
_GEMMA4_VISION = {"model_type": "gemma4_vision", "num_hidden_layers": 2, "pooling_kernel_size": 1}
_GEMMA4_VISION |= {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "patch_size": 8}
_GEMMA4_VISION |= _all(4, "num_attention_heads num_key_value_heads")
_SWIN = {"embed_dim": 12, "num_heads": [1, 2, 2, 4], "hidden_size": 96, "window_size": 2}
_SWIN |= {"image_size": 64}
_FORECAST = {
    "prediction_length": 6,
    "context_length": 12,
    "num_time_features": 1,
    "feature_size": 10,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_SMALL_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}

# These apply wherever a configuration of the type occurs, also inside another.
SETTINGS = {
    # The defaults would leave out the attention layers, or their most unusual kind.
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _layers("linear", "full"),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "minimax_m3_vl_text": _layers("full", "indexed", index_n_heads=2),
    "recurrent_gemma": {"num_hidden_layers": 4},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    },
    **_each(_SHARED_KV, "gemma4_text gemma4_unified_text"),
    "gemma3n_text": _SHARED_KV
    | {"intermediate_size": 32, "activation_sparsity_pattern": [0.0] * 4},
    # Sizes that must agree with others.
    **_each(_sections(2, 3, 3), "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text"),
    **_each(_sections(2, 3, 3), "glm_image_text glm_ocr_text paddleocr_vl_text hunyuan_vl_text"),
    **_each(_sections(1, 1, 2), "glm4v_moe_text hy_v4_vl_text"),
    "ernie4_5_vl_moe_text": _sections(3, 3, 2) | {"moe_intermediate_size": [32, 32]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2},
    "dory": _layers(
        "sliding", "full", "full", n_input_layers=1, n_recurrent_layers=1, n_output_layers=1
    ),
    "esm": {"pad_token_id": 1, "mask_token_id": 3, "position_embedding_type": "rotary"},
    "diffllama": {"attention_dropout": 0.0},
    "falcon_h1": {"mamba_d_ssm": 128},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "kolibri1_1": _layers(
        "sliding", "indexed", "indexed", index_layers=[1], kv_source_layers=[0, 1, 1]
    )
    | {"index_pool_size": 8, "index_compression": 2, "index_num_local_tokens": 2}
    | {"index_num_sink_tokens": 1, "index_num_heads": 2},
    "mistral4": {"head_dim": 16},
    "mistral_large4_text": {"kv_source_layers": None},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 5},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    **_each({"hidden_size_global": 64}, "blt_local_encoder blt_local_decoder"),
    **_each({"upsample_groups": 64, "num_filters": 4, "codebook_size": 128}, "mimi mimi_decoder"),
    "chameleon": {"vocabulary_map": {"<image>": 150}},
    "emu3": {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151}},
    **_each(_SMALL_VQ, "chameleon_vqgan janus_vqgan emu3_vqgan"),
    "blip-2": {"image_token_index": 150},
    "instructblip": {"image_token_index": 150, "num_query_tokens": 4},
    "dia_decoder": {"cross_hidden_size": 64, "cross_head_dim": 16}
    | _all(4, "cross_num_attention_heads cross_num_key_value_heads"),
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "kosmos-2": {"latent_query_num": 4},
    **_each(_FORECAST, "informer time_series_transformer"),
    "gemma4_audio": {"subsampling_conv_channels": [128, 32]},
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "audio-spectrogram-transformer": {"num_mel_bins": 16, "max_length": 32},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 64}
    | _all(64, "projector_input_dim projector_output_dim"),
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128}
    | {"num_global_layers": 1},
    **_each({"image_grid_pinpoints": [[32, 32]]}, "llava_next llava_next_video llava_onevision"),
    **_each({"vision_start_token_id": 150}, "qwen2_5_omni_thinker qwen3_omni_moe_thinker"),
    "muse_spark_audio": {"hidden_sizes": [16, 16, 32, 64]},
    "moonshine_streaming": {"num_key_value_heads": 4},
    **_each(_SWIN, "swin swinv2 donut-swin maskformer-swin"),
    "florence_vision": {"embed_dim": [8, 16, 32, 64]} | _all([1, 2, 4, 4], "num_heads num_groups"),
    **_each({"num_queries": 8, "num_feature_levels": 3}, "grounding-dino mm-grounding-dino"),
    "swin2sr": {"depths": [2], "num_heads": [4]},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "vjepa2": {"pred_num_hidden_layers": 1},
    # Their default backbones need timm.
    **_each({"backbone_config": _RESNET}, "detr conditional_detr dab-detr deformable_detr"),
    **_each({"backbone_config": _RESNET}, "table-transformer"),
}
