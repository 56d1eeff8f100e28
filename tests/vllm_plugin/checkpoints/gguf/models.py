"""Small random checkpoints of the newer architectures, in the form in which their makers publish them."""

import json
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

from tests.vllm_plugin.checkpoints.gguf.files import SHAPE, SMOLLM2, SMOLLM2_VOCABULARY, save_tokenizer

BYTE_LEVEL = {"vocab_size": SMOLLM2_VOCABULARY}
DELTA = BYTE_LEVEL | {"num_hidden_layers": 4, "full_attention_interval": 4}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
QWEN35 = DELTA | {"rope_parameters": MROPE | {"mrope_interleaved": True}}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"], "sliding_window": 16}
GEMMA4 |= {"global_head_dim": 64, "vocab_size_per_layer_input": 400, "final_logit_softcapping": 5.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 2, "topk_group": 1}
ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_shared_experts": 1, "norm_topk_prob": True}
LATENT = BYTE_LEVEL | ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 96, "head_dim": 16}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 64, "num_nextn_predict_layers": 0}
GRANITE = BYTE_LEVEL | {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 192,
    "attention_multiplier": 0.2,
}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16}
NEMOTRON = BYTE_LEVEL | {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= {"chunk_size": 16, "time_step_min": 1e-9, "num_hidden_layers": 3}
LFM2 = BYTE_LEVEL | {"layer_types": ["conv", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONG_ROPE |= dict.fromkeys(["short_factor", "long_factor"], [1 + i / 4 for i in range(16)])  # noqa: RUF024

# By GGUF's name of the architecture, and then a word for a variant. Each has its type in Transformers.
MODELS = {
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS),
    "qwen3next": ("qwen3_next", DELTA | QWEN_EXPERTS),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gpt-oss": (
        "gpt_oss",
        BYTE_LEVEL
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}
        | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"},
    ),
    "granitehybrid with experts": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 4, "position_embedding_type": "nope"},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False}),
    "lfm2moe": (
        "lfm2_moe",
        LFM2 | {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON | ROUTED | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 96},
    ),
    "deepseek2": ("deepseek_v3", LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "deepseek2 V2-Lite": (
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "n_group": 1, "norm_topk_prob": False, "topk_method": "greedy"}
        | {"num_hidden_layers": 27, "initializer_range": 0.04},
    ),
    "glm4moe": (
        "glm4_moe",
        ROUTED
        | {
            "vocab_size": SMOLLM2_VOCABULARY + 64,
            "use_qk_norm": True,
            "attention_bias": True,
            "num_nextn_predict_layers": 0,
        },
    ),
    "mistral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "beta_fast": 32.0, "beta_slow": 1.0}
        },
    ),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
}

# What published configurations say, and Transformers leaves out.
PUBLISHED = {
    "deepseek2": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "deepseek2 V2-Lite": {"scoring_func": "softmax"},
    **{name: {"layer_types": ["mamba", "attention"]} for name in ("granitehybrid", "granitehybrid with experts")},
    # With a model_type, the converter would get this key back from Transformers, and take the model for an MoE.
    "nemotron_h": {
        "num_experts_per_tok": None,
        "n_routed_experts": None,
        "n_group": None,
        "topk_group": None,
        "model_type": None,
        "hybrid_override_pattern": "M*-",
    },
    "lfm2": {"block_ff_dim": 192, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0},
}


def build(name, **changes):
    model_type, options = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    shake(model)
    return model


def shake(model):
    """Norms, biases and the like start as constants, with which a fault would not show."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # With its first values, a state would be forgotten at once.
            tensor.normal_(-2, 0.3)
        elif tensor.is_floating_point() and (tensor.dim() == 1 or tensor.min() == tensor.max()):
            tensor += torch.randn_like(tensor) / 10


def save(name, model, folder):
    model.save_pretrained(folder)
    edit_config(folder, PUBLISHED.get(name, {}))
    if name.startswith("gemma4"):
        gemmas_tokenizer(model.config.vocab_size).save_pretrained(folder)
    elif name == "glm4moe":  # The converter looks these up.
        special = ["[gMASK]", "<|user|>", "<|observation|>"]
        transformers.AutoTokenizer.from_pretrained(SMOLLM2, extra_special_tokens=special).save_pretrained(folder)
    else:
        save_tokenizer(model.config.vocab_size, folder)
    if name == "qwen35moe":  # Transformers would otherwise split its text as Qwen's own tokenizer does.
        edit_config(folder, {"model_type": None})


def edit_config(folder, changes):
    """A value of None removes its key."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in config.items() if x is not None or key not in changes}))


def gemmas_tokenizer(size):
    """Byte-pair merges over text whose spaces are marked as in SentencePiece."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    first = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    trained.train_from_iterator(topics["types"].splitlines(), trainer)
    pieces = json.loads(trained.to_str())["model"]
    return transformers.GemmaTokenizer(vocab=pieces["vocab"], merges=list(map(tuple, pieces["merges"])))
