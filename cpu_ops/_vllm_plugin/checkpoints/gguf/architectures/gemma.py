"""Gemma's four generations."""

import torch

from cpu_ops._vllm_plugin.checkpoints.gguf import rotary
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures import parts
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model, Scope


def _start(model: Model, norm_offset: int) -> None:
    model.norm_offset, model.dtypes = norm_offset, [torch.bfloat16]  # Gemma's activations overflow float16.


def _query_scalar(model: Model, shape: parts.Heads, layers_of_27b: int) -> int:
    """No file says that the 27B models scale their queries differently. They are known by their number of layers."""
    return model.hidden // shape.queries if model.layers == layers_of_27b else shape.size


def _sliding_rope(model: Model) -> dict[str, object]:
    return {"rope_type": "default", "rope_theta": rotary.base(model.keys, "rope.freq_base_swa")}


def gemma(model: Model) -> None:
    _start(model, 1)
    parts.rotation(model, parts.decoder(model).size)
    model.is_a("gemma", "GemmaForCausalLM")


def gemma2(model: Model) -> None:
    _start(model, 1)
    keys, shape = model.keys, parts.decoder(model, is_sandwich=True)
    keys.refuse_unless({"rope.freq_base_swa": parts.rotation(model, shape.size)["rope_theta"]})
    model.is_a(
        "gemma2",
        "Gemma2ForCausalLM",
        query_pre_attn_scalar=_query_scalar(model, shape, 46),
        sliding_window=keys.integer("attention.sliding_window", 4096),
        layer_types=parts.layer_types(parts.sliding_layers(model, 2)),
        attn_logit_softcapping=keys.number("attn_logit_softcapping", 50.0, least=0.01),
        final_logit_softcapping=keys.number("final_logit_softcapping", 30.0) or None,
    )


def gemma3(model: Model) -> None:
    _start(model, 1)
    keys, shape = model.keys, parts.decoder(model, is_sandwich=True, norms=("q_norm", "k_norm"))
    window = keys.integer("attention.sliding_window", 0, least=0)
    parts.may_be_bidirectional(model)
    model.is_a(
        "gemma3_text",
        "Gemma3ForCausalLM",
        rope_parameters={
            "full_attention": parts.rotation(model, shape.size),
            "sliding_attention": _sliding_rope(model),
        },
        query_pre_attn_scalar=_query_scalar(model, shape, 62),
        sliding_window=window or None,
        layer_types=parts.layer_types(parts.sliding_layers(model, 6) if window else [False] * model.layers),
        attn_logit_softcapping=None,
        final_logit_softcapping=keys.number("final_logit_softcapping", 0) or None,
    )


def gemma4(model: Model) -> None:
    """Its sliding and its full layers have heads of different shapes, and its last layers may borrow their cache."""
    _start(model, 0)
    keys, slides = model.keys, parts.sliding_layers(model, 6)
    owners = model.layers - keys.integer("attention.shared_kv_layers", 0, least=0, most=model.layers - 1)
    if slides[-1] or (owners < model.layers and slides[owners - 2 : owners] != [True, False]):
        raise keys.error("attention.sliding_window_pattern", "full in the last layer, and in the last with a cache")
    sliding_size = keys.integer("attention.key_length_swa")
    keys.refuse_unless({"attention.value_length_swa": sliding_size, "rope.dimension_count_swa": sliding_size})
    kv_heads = keys.per_layer("attention.head_count_kv", model.layers)
    full = parts.heads(model, kv_heads[-1])
    sliding = parts.Heads(full.queries, kv_heads[0] if slides[0] else full.keys, sliding_size)
    shapes = [sliding if x else full for x in slides]
    if kv_heads != [shape.keys for shape in shapes] or not sliding.keys or full.queries % sliding.keys:
        raise keys.error("attention.head_count_kv", "a divisor of the heads, and alike in layers of one kind")
    widths = keys.per_layer("feed_forward_length", model.layers)
    is_double = widths[-1] != widths[0]
    if not widths[0] or widths != [widths[0] * (2 if is_double and i >= owners else 1) for i in range(model.layers)]:
        raise keys.error("feed_forward_length", "the same in every layer, or twice that in those that borrow a cache")

    per_layer_width = keys.integer("embedding_length_per_layer_input", 0, least=0)
    first_full = f"blk.{slides.index(False)}"
    keys_are_values = not (model.has(f"{first_full}.attn_v.weight") or model.has(f"{first_full}.attn_qkv.weight"))
    model.skip("rope_freqs.weight")
    of_full = {"head_dim": full.size, "num_key_value_heads": full.keys}
    model.is_a(
        "gemma4_text",
        "Gemma4ForCausalLM",
        max_position_embeddings=rotary.positions(keys),
        rope_parameters={
            "full_attention": rotary.proportional(keys, full.size, model.tensor("rope_freqs.weight")),
            "sliding_attention": _sliding_rope(model),
        },
        head_dim=sliding.size,
        num_key_value_heads=sliding.keys,
        per_layer_config={i: of_full for i, x in enumerate(slides) if not x},
        layer_types=parts.layer_types(slides),
        sliding_window=keys.integer("attention.sliding_window"),
        num_kv_shared_layers=model.layers - owners,
        attention_k_eq_v=keys_are_values,
        intermediate_size=widths[0],
        use_double_wide_mlp=is_double,
        hidden_size_per_layer_input=per_layer_width,
        vocab_size_per_layer_input=model.vocabulary,
        rms_norm_eps=parts.epsilon(model),
        final_logit_softcapping=keys.number("final_logit_softcapping", 0) or None,
    )
    parts.ends(model)
    if per_layer_width:
        _per_layer_inputs(model, per_layer_width)
    for i, layer in model.each_layer():
        layer.norm("attn_norm", "input_layernorm")
        _gemma4_attention(layer.within("self_attn"), shapes[i], i < owners, keys_are_values and not slides[i])
        parts.sandwich_norms(layer)
        parts.mlp(layer.within("mlp"), widths[i])
        if model.experts:
            _gemma4_experts(layer)
        if layer.has("layer_output_scale.weight"):
            layer.floats("layer_output_scale.weight", "layer_scalar", 1)


def _gemma4_attention(scope: Scope, shape: parts.Heads, has_cache: bool, keys_are_values: bool) -> None:
    hidden, width = scope.model.hidden, shape.queries * shape.size
    if has_cache and not keys_are_values:
        return parts.attention(scope, shape, norms=("q_norm", "k_norm"))
    scope.linear("attn_q", "q_proj", width, hidden)
    scope.norm("attn_q_norm", "q_norm", shape.size)
    scope.linear("attn_output", "o_proj", hidden, width)
    if not has_cache:
        return scope.skip("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    scope.linear("attn_k", "k_proj", shape.keys * shape.size, hidden)
    return scope.norm("attn_k_norm", "k_norm", shape.size)


def _per_layer_inputs(model: Model, width: int) -> None:
    whole = model.whole("model.")
    whole.linear("per_layer_token_embd", "embed_tokens_per_layer", model.vocabulary, model.layers * width)
    whole.linear("per_layer_model_proj", "per_layer_model_projection", model.layers * width, model.hidden)
    whole.norm("per_layer_proj_norm", "per_layer_projection_norm", width)
    for _, layer in model.each_layer():
        layer.linear("inp_gate", "per_layer_input_gate", width, model.hidden)
        layer.linear("proj", "per_layer_projection", model.hidden, width)
        layer.norm("post_norm", "post_per_layer_input_norm")


def _gemma4_experts(layer: Scope) -> None:
    model = layer.model
    width, per_token = model.keys.integer("expert_feed_forward_length"), parts.experts_per_token(model)
    model.config |= {"enable_moe_block": True, "num_experts": model.experts, "top_k_experts": per_token}
    model.config["moe_intermediate_size"] = width
    parts.experts(layer, "router.proj", width)
    layer.floats("ffn_gate_inp.scale", "router.scale", model.hidden)
    if layer.has("ffn_down_exps.scale") and layer.type_of("ffn_down_exps.weight") != "NVFP4":  # Which has it folded in.
        layer.floats("ffn_down_exps.scale", "router.per_expert_scale", model.experts)
    layer.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
    layer.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
    layer.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")
