"""What single architectures need, beyond the shrinking in small_models.py. Most tables are by `model_type`.

A Transformers class's defaults are not always those of any published checkpoint, and vLLM reads the published form.
"""

_CONV_AND_ATTENTION = 2 * ["conv", "full_attention"]
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}

# Changes to the configuration, which both libraries see.
CHANGES = {
    "axk1": {"n_group": 1},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "ernie4_5_moe": {"moe_layer_end_index": 3},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256},
    "glm4_moe": {"head_dim": 32},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": 2 * ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2": {"layer_types": _CONV_AND_ATTENTION},
    "lfm2_moe": {"layer_types": _CONV_AND_ATTENTION},
    "llama4_text": {"moe_layers": [0, 1, 2, 3], "num_experts_per_tok": 1, "attention_chunk_size": 32},
    "longcat_flash": {"zero_expert_num": 4, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "olmo_hybrid": {"linear_num_key_heads": 4},  # Transformers saves its convolution in three parts of equal size.
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_vision": {"depth": 1, "embed_dim": 64, "num_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4, "output_gate_type": "silu"},
    "shieldgemma2": {"yes_token_index": 5, "no_token_index": 6},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "mamba_headdim": 32, "kv_channels": 32}
    | {"num_key_value_heads": 4, "num_query_groups": 4, "hybrid_layer_ids": [3]},
    "zaya": {"num_experts_per_tok": 1},
}

# Fields of config.json that only vLLM sees. They state what the Transformers class does without being told.
FOR_VLLM = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    # On purpose, vLLM gives Cohere's windows one token more than Transformers does.
    "cohere2": {"sliding_window": 19},
    "cohere2_moe": {"sliding_window": 19},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "ergo": {"head_dim": 32},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "gte": {"position_embedding_type": "rope"},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "inkling_text": {"use_embed_norm": True, "use_global_scale": True, "sconv_kernel_size": 4}
    | {"local_layer_ids": [0, 1, 2], "q_bias": False, "o_bias": False, "use_gate_bias": True, "norm_after_topk": True}
    | {"gate_activation": "sigmoid", "shared_expert_sink": True, "final_logit_softcapping": None},
    "kimi_linear": {"mla_use_nope": True}
    | {
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "head_dim": 32,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        }
    },
    "lfm2": {"conv_dim": 128, "block_dim": 128},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1], "layernorm_epsilon": 1e-5}
    | {"sliding_window_size": 20, "swa_head_dim": 32, "swa_v_head_dim": 32, "swa_num_attention_heads": 4}
    | {"swa_num_key_value_heads": 4, "add_swa_attention_sink_bias": True, "partial_rotary_factor": 0.334}
    | {"rope_theta": 5e6, "swa_rope_theta": 1e4},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nomic_bert": {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "n_inner": 192, "n_embd": 128}
    | {"n_layer": 4, "rotary_emb_scale_base": None, "rotary_emb_interleaved": False}
    | dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"], False),
    "xlm-roberta": {"position_embedding_type": "absolute"},
}

# Parts of a saved tensor's name, and what stands there in the checkpoints that vLLM reads.
RENAMES = {
    "gte": {"gte.": "new."},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
    "shieldgemma2": {"model.model.": ""},
}

# vLLM's own refusals, which name their reason.
REFUSALS = ("Flint requires FlashInfer attention",)

# Options of the engine. Ergo takes only a tokenizer of its own. vLLM does not build the other two in float32, and
# Transformers cannot write Inkling's published layout. Both are refused, so their weights do not matter.
ENGINE_OPTIONS = {
    "ErgoForCausalLM": {"skip_tokenizer_init": True},
    "InklingForCausalLM": {"dtype": "bfloat16", "load_format": "dummy"},
    "Qwen4ExpForCausalLM": {"dtype": "bfloat16"},
}

# vLLM cannot run these without their image inputs switched on.
NEED_IMAGE_PROCESSORS = {"clip": "CLIPImageProcessor", "siglip": "SiglipImageProcessor"}

# Transformers has a class of this name, but cannot make a checkpoint of the model that vLLM means by it.
_NO_PROJECTION = "the Transformers class lacks the retrieval projection of vLLM's"
CANNOT_BE_BUILT = {
    "ColModernVBertForRetrieval": "vLLM reads the configuration of the original release, and not this port's",
    "InklingForConditionalGeneration": "its image and audio towers do not shrink",
    "DoryForCausalLM": "Transformers reads the published layout of its weights, but cannot write it",
    "ModernVBertModel": _NO_PROJECTION,
    "Siglip2Model": "the Transformers class takes no text without an image",
    "UltraVBertModel": _NO_PROJECTION,
}
