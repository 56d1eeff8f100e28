"""Builds a small random model of any architecture, by shrinking the default configuration of its Transformers class."""

import torch
import transformers

from tests.sweep import quirks

LAYERS, VOCABULARY = 4, 256
_MOST_PARAMETERS = 60_000_000

# The value for each of these fields, in a configuration that has the field and does not leave it empty.
_SIZES = {
    128: "hidden_size decoder_dmodel n_embd d_model word_embed_proj_dim embedding_size block_dim conv_dim",
    192: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    32: "head_dim global_head_dim swa_head_dim v_head_dim qk_nope_head_dim mamba_d_head mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim",
    16: "qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size "
    "hidden_size_per_layer_input",
    20: "sliding_window attention_chunk_size local_attention",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head linear_num_value_heads swa_num_attention_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk n_group "
    "linear_num_key_heads",
    1: "topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_nextn_predict_layers num_kv_shared_layers",
    512: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    0.05: "initializer_range",
}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers")
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()} | dict.fromkeys(
    _LAYER_COUNTS, LAYERS
)


def transformers_class(architecture):
    """The two libraries differ in the case of some names."""
    by_name = {name.lower(): name for name in dir(transformers)}
    name = architecture if architecture in by_name.values() else by_name.get(architecture.lower())
    return name and getattr(transformers, name)


def _some_layers(kinds):
    """The first layers of a list that has an entry for each, changed so that every kind of entry still occurs."""
    first = kinds[:LAYERS]
    missing = [kind for i, kind in enumerate(kinds) if kind not in kinds[:i] and kind not in first][: LAYERS - 1]
    return first[: LAYERS - len(missing)] + missing


def _shrink(fields):
    layers = next((fields[name] for name in _LAYER_COUNTS if name in fields), None)
    small = {}
    for name, value in fields.items():
        if name == "per_layer_config" and value:  # It describes the rarer kind of layer, which is now the last.
            value = {LAYERS - 1: _shrink(next(iter(value.values())))}
        elif isinstance(value, dict) and name.endswith("_config"):
            value = _shrink(value)
        elif isinstance(value, list) and len(value) == layers:
            value = _some_layers([_SMALL.get(name, x) for x in value])
        elif name.endswith("token_id") and value is not None:
            value = value if isinstance(value, int) and value < 3 else 2
        elif name in _SMALL and value:
            value = _SMALL[name]
        small[name] = value
    if small.get("kv_lora_rank"):  # Latent attention has a key for each head, and rotates only a part of it.
        derived = {"num_key_value_heads": 4, "qk_head_dim": 48, "head_dim": 16}
        small |= {name: value for name, value in derived.items() if name in small}
    return small | quirks.CHANGES.get(fields.get("model_type"), {})


def build(architecture):
    model_class = transformers_class(architecture)
    config = model_class.config_class.from_dict(_shrink(model_class.config_class().to_dict()))
    with torch.device("meta"):
        parameters = model_class._from_config(config).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms, biases and the like start as constants, with which a fault would not show.
            if parameter.numel() and parameter.min() == parameter.max():
                parameter += torch.randn_like(parameter) * 0.05
    return model
