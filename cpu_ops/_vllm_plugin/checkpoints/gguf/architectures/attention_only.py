"""The models in which every layer has attention, other than Qwen's and Gemma's."""

import math

from cpu_ops._vllm_plugin.checkpoints.gguf import rotary
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures import parts
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model, Scope

_SOFTMAX, _SIGMOID = 1, 2  # The values of expert_gating_func.


def llama(model: Model) -> None:
    router = "block_sparse_moe.gate" if model.experts else None
    parts.rotation(model, parts.decoder(model, interleaved=True, router=router).size)
    if router:
        return model.is_a("mixtral", "MixtralForCausalLM")
    parts.may_be_bidirectional(model)
    return model.is_a("llama", "LlamaForCausalLM")


def mistral3(model: Model) -> None:
    keys = model.keys
    damping = keys.number("rope.scaling.yarn_log_multiplier", 0)
    rope = parts.rotation(model, parts.decoder(model, interleaved=True).size, yarn_damping=damping)
    model.is_a("mistral", "MistralForCausalLM", sliding_window=None)
    if beta := keys.number("attention.temperature_scale", 0):
        period = rope.get("original_max_position_embeddings", model.config["max_position_embeddings"])
        model.config["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": period}


def granite(model: Model) -> None:
    if model.name == "granite":  # Here this key says whether there is a rotary embedding at all.
        model.keys.refuse_unless({"rope.scaling.finetuned": True})
    router = "block_sparse_moe.router.layer" if model.experts or model.name == "granitemoe" else None
    size = parts.decoder(model, interleaved=True, router=router).size
    parts.rotation(model, size)
    names = ("granitemoe", "GraniteMoeForCausalLM") if router else ("granite", "GraniteForCausalLM")
    model.is_a(*names, **parts.granite_multipliers(model, size))


def phi3(model: Model) -> None:
    """llama.cpp ignores its sliding window, which converters have written wrongly."""
    shape, hidden, width = parts.heads(model), model.hidden, model.keys.integer("feed_forward_length")
    rope = parts.rotation(model, shape.size, may_be_partial=True, long_rope=model.has("rope_factors_long.weight"))
    if rope["rope_type"] == "longrope":
        pairs = round(shape.size * rope.get("partial_rotary_factor", 1)) // 2
        for kind in ("long", "short"):
            stored = model.tensor(f"rope_factors_{kind}.weight")
            rope[f"{kind}_factor"] = rotary.divisors(stored, pairs).tolist()
            model.skip(stored.name)
        model.config["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    model.is_a("phi3", "Phi3ForCausalLM", intermediate_size=width, rms_norm_eps=parts.epsilon(model))
    parts.ends(model)
    for _, layer in model.each_layer():
        layer.norm("attn_norm", "input_layernorm")
        layer.linear("attn_qkv", "self_attn.qkv_proj", (shape.queries + 2 * shape.keys) * shape.size, hidden)
        layer.linear("attn_output", "self_attn.o_proj", hidden, shape.queries * shape.size)
        layer.norm("ffn_norm", "post_attention_layernorm")
        layer.linear("ffn_up", "mlp.gate_up_proj", 2 * width, hidden)
        layer.linear("ffn_down", "mlp.down_proj", hidden, width)


def gpt_oss(model: Model) -> None:
    keys, shape, width = model.keys, parts.heads(model), model.keys.integer("expert_feed_forward_length")
    rope, slides = parts.rotation(model, shape.size), parts.sliding_layers(model, 2)
    # vLLM's class has these built in.
    if rope["rope_type"] != "yarn":
        raise keys.error("rope.scaling.type", "yarn for cpu-ops")
    if slides != [i % 2 == 0 for i in range(model.layers)]:
        raise keys.error("attention.sliding_window_pattern", "2 for cpu-ops")
    if not math.isclose(parts.epsilon(model), 1e-5, rel_tol=1e-6):
        raise keys.error("attention.layer_norm_rms_epsilon", "1e-5 for cpu-ops")
    keys.refuse_unless({"rope.freq_base_swa": rope["rope_theta"], "rope.scaling.attn_factor": 1})
    model.is_a(
        "gpt_oss",
        "GptOssForCausalLM",
        rope_parameters={"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False} | rope,
        intermediate_size=width,
        num_local_experts=model.experts,
        num_experts_per_tok=parts.experts_per_token(model),
        sliding_window=keys.integer("attention.sliding_window"),
        layer_types=parts.layer_types(slides),
    )
    parts.ends(model, can_tie=False)
    for _, layer in model.each_layer():
        layer.norm("attn_norm", "input_layernorm")
        parts.attention(layer.within("self_attn"), shape, bias=True)
        layer.floats("attn_sinks.weight", "self_attn.sinks", shape.queries)
        layer.norm("post_attention_norm", "post_attention_layernorm")
        parts.experts(layer, "mlp.router", width, bias=True)


def _layers_as_in_deepseek(model: Model, has_head: bool) -> list[Scope]:
    """The ends and the MLPs of a model whose first few are dense. Returns every layer, and then the head."""
    keys, config = model.keys, model.config
    config |= parts.routing(model) | {
        "intermediate_size": keys.integer("feed_forward_length"),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, least=0, most=model.layers),
        "n_shared_experts": keys.integer("expert_shared_count", 0, least=0, most=1024) or None,
        "rms_norm_eps": parts.epsilon(model),
        "num_nextn_predict_layers": int(has_head),
    }
    parts.ends(model, can_tie=False)
    layers = [layer for _, layer in model.each_layer()]
    if has_head:
        layers.append(model.head(f"model.layers.{model.layers}."))
        parts.head_inputs(layers[-1], ("enorm", "hnorm", "eh_proj", "shared_head.norm"), is_plain=True)
    for i, layer in enumerate(layers):
        layer.norm("attn_norm", "input_layernorm")
        mlp, width = layer.within("mlp"), config["moe_intermediate_size"]
        if i < config["first_k_dense_replace"]:
            parts.mlp(mlp, config["intermediate_size"])
            continue
        parts.experts(mlp, "gate", width)
        if config["topk_method"] == "noaux_tc":
            parts.choice_bias(mlp)
        if shared := config["n_shared_experts"]:
            parts.mlp(mlp.within("shared_experts"), shared * width, suffix="_shexp")
    return layers


def glm4_moe(model: Model) -> None:
    has_head, shape, bias = model.set_head_apart(), parts.heads(model), parts.has_attention_bias(model)
    model.keys.refuse_unless({"expert_gating_func": _SIGMOID})
    parts.rotation(model, shape.size, may_be_partial=True)
    norms = ("q_norm", "k_norm") if model.has("blk.0.attn_q_norm.weight") else ()
    model.is_a("glm4_moe", "Glm4MoeForCausalLM", attention_bias=bias, use_qk_norm=bool(norms), topk_method="noaux_tc")
    for layer in _layers_as_in_deepseek(model, has_head):
        parts.attention(layer.within("self_attn"), shape, bias=bias, output_bias=False, norms=norms)
        layer.norm("post_attention_norm", "post_attention_layernorm")
    model.config["n_shared_experts"] = model.config["n_shared_experts"] or 0


def deepseek2(model: Model) -> None:
    """DeepSeek-V2 and V3, and the models that have their layers, such as Kimi K2 and GLM-4.7-Flash."""
    keys, has_head = model.keys, model.set_head_apart()
    heads, rotated = keys.integer("attention.head_count"), keys.integer("rope.dimension_count")
    suffix = "_mla" if keys.raw("attention.key_length_mla") else ""  # Older files have only the expanded form.
    key_size = keys.integer(f"attention.key_length{suffix}", least=rotated + 1) - rotated
    is_glm = model.layers in (47, 48) and model.vocabulary == 154880  # Its first files do not name their scores.
    scoring = keys.integer("expert_gating_func", 0, least=0, most=_SIGMOID) or (_SIGMOID if is_glm else _SOFTMAX)
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in model.stored)
    rope = parts.rotation(model, rotated)
    if rope["rope_type"] == "yarn":
        keys.refuse_unless({"rope.scaling.attn_factor": 1})
        damping = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0)
        del rope["attention_factor"]
        rope |= {"mscale": damping or 1.0, "mscale_all_dim": damping}
    elif rope["rope_type"] != "default":
        raise keys.error("rope.scaling.type", "none or yarn for cpu-ops")
    model.is_a(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=keys.integer("attention.q_lora_rank", 0, least=0) or None,
        kv_lora_rank=keys.integer("attention.kv_lora_rank"),
        qk_nope_head_dim=key_size,
        qk_rope_head_dim=rotated,
        v_head_dim=keys.integer(f"attention.value_length{suffix}"),
        scoring_func="sigmoid" if scoring == _SIGMOID else "softmax",
        topk_method="noaux_tc" if has_bias else "group_limited_greedy",
    )
    for layer in _layers_as_in_deepseek(model, has_head):
        _latent_attention(layer.within("self_attn"))
        layer.norm("ffn_norm", "post_attention_layernorm")


def _latent_attention(scope: Scope) -> None:
    hidden, config = scope.model.hidden, scope.model.config
    heads, latent, rotated = config["num_attention_heads"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    key_size, value_size = config["qk_nope_head_dim"], config["v_head_dim"]
    if rank := config["q_lora_rank"]:
        scope.linear("attn_q_a", "q_a_proj", rank, hidden)
        scope.norm("attn_q_a_norm", "q_a_layernorm", rank)
        scope.linear("attn_q_b", "q_b_proj", heads * (key_size + rotated), rank)
    else:
        scope.linear("attn_q", "q_proj", heads * (key_size + rotated), hidden)
    scope.linear("attn_kv_a_mqa", "kv_a_proj_with_mqa", latent + rotated, hidden)
    scope.norm("attn_kv_a_norm", "kv_a_layernorm", latent)
    shape = [heads * (key_size + value_size), latent]
    if scope.has("attn_k_b.weight"):
        to_keys = scope.rows("attn_k_b.weight", heads, latent, key_size)
        to_values = scope.rows("attn_v_b.weight", heads, value_size, latent)
        scope.put("kv_b_proj.weight", to_keys, to_values, shape=shape, is_latent=True)
        scope.skip("attn_kv_b.weight")
    else:
        scope.floats("attn_kv_b.weight", "kv_b_proj.weight", *shape, shape=shape)
    scope.linear("attn_output", "o_proj", hidden, heads * value_size)


def bert(model: Model) -> None:
    keys, hidden, shape = model.keys, model.hidden, parts.heads(model)
    if keys.flag("attention.causal", True):
        raise keys.error("attention.causal", "false")
    width, positions = keys.integer("feed_forward_length"), keys.integer("context_length")
    token_types = math.prod(model.tensor("token_types.weight").shape[:-1])
    model.is_a(
        "bert",
        "BertModel",
        intermediate_size=width,
        max_position_embeddings=positions,
        type_vocab_size=token_types,
        layer_norm_eps=keys.number("attention.layer_norm_epsilon", most=1),
    )
    embeddings = model.whole("embeddings.")
    embeddings.linear("token_embd", "word_embeddings", model.vocabulary, hidden)
    embeddings.linear("position_embd", "position_embeddings", positions, hidden)
    embeddings.linear("token_types", "token_type_embeddings", token_types, hidden)
    embeddings.norm("token_embd_norm", "LayerNorm", bias=True)
    for _, layer in model.each_layer("encoder.layer"):
        names = ("self.query", "self.key", "self.value", "output.dense")
        parts.attention(layer.within("attention"), shape, bias=True, names=names)
        layer.norm("attn_output_norm", "attention.output.LayerNorm", bias=True)
        layer.linear("ffn_up", "intermediate.dense", width, hidden, bias=True)
        layer.linear("ffn_down", "output.dense", hidden, width, bias=True)
        layer.norm("layer_output_norm", "output.LayerNorm", bias=True)
