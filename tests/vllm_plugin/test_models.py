"""Families of decoders, small and random, compiled by vLLM and compared with Transformers in float32."""

import pytest
import torch
import transformers

from tests.cases import slow_among
from tests.vllm_plugin.engine import HEADS, SHAPE, assert_logprobs_match, run_engine

DENSE = SHAPE | HEADS
WINDOW = {"sliding_window": 20}
GEMMA = DENSE | WINDOW | {"head_dim": 24, "query_pre_attn_scalar": 24}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
BOTH_KINDS = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}

FAMILIES = {
    "llama": DENSE,
    "granite": DENSE | {"residual_multiplier": 0.22, "attention_multiplier": 0.2},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 40},
    "mistral": DENSE | WINDOW,
    # Its two layers have different block tables, which the one compiled graph must keep apart.
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"layer_types": BOTH_KINDS},
    # Its last two layers read the caches of the first two.
    "gemma4_text": DENSE
    | WINDOW
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * BOTH_KINDS}
    | {"head_dim": 24, "global_head_dim": 32, "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16},
    "phi3": DENSE | {"pad_token_id": 0, "eos_token_id": 2},
    "gpt2": {"vocab_size": 256, "n_embd": 96, "n_layer": 2, "n_head": 4, "initializer_range": 0.1},
    "bloom": {"vocab_size": 256, "hidden_size": 96, "n_layer": 2, "n_head": 6, "initializer_range": 0.1},  # ALiBi
    # Sinks, and experts with biases.
    "gpt_oss": DENSE
    | WINDOW
    | EXPERTS
    | {"head_dim": 24, "rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0}},
    "granitemoe": DENSE | EXPERTS | {"attention_multiplier": 0.2},
    "mixtral": DENSE | EXPERTS,
    # A shared expert.
    "qwen2_moe": DENSE
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 56},
    # A class for hybrids, but with only attention layers.
    "granitemoehybrid": DENSE
    | {"layer_types": 2 * ["attention"], "num_local_experts": 0, "shared_intermediate_size": 136}
    | {"mamba_n_heads": 6, "position_embedding_type": "rope", "attention_multiplier": 0.2},
    # Multi-head latent attention, and a router that first chooses groups of experts.
    "deepseek_v3": DENSE
    | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 48, "first_k_dense_replace": 0}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16}
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


def configure(family, **changes):
    return transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)


def build(family, **changes):
    config = configure(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):  # They start at or near zero, where a fault would not show.
            torch.nn.init.normal_(parameter, std=2 if "sinks" in name else 0.2)
    return model


@pytest.mark.parametrize(
    "family",
    slow_among(FAMILIES, "granite", "qwen2", "qwen3", "gemma3_text", "phi3", "mixtral", "qwen2_moe", "deepseek_v3"),
)
def test_logprobs_match(family, tmp_path):
    model = build(family)
    result = run_engine(model, tmp_path, dtype="float32", max_model_len=512)
    assert_logprobs_match(model, result, 2e-4)
    attention = "latent_attention" if "kv_lora_rank" in FAMILIES[family] else "paged_attention"
    assert result.graph.count(attention) == model.config.num_hidden_layers
    assert result.graph.count("_moe") == 2 * ("num_experts_per_tok" in FAMILIES[family])
    assert not {"mm", "addmm", "bmm", "topk"} & set(result.graph.split())
