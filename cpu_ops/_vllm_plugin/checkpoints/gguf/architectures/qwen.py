"""Qwen's models."""

from cpu_ops._vllm_plugin.checkpoints.gguf.architectures import parts
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model, Scope
from cpu_ops._vllm_plugin.checkpoints.gguf.sources import Rows

_NORMS = ("q_norm", "k_norm")


def qwen2(model: Model) -> None:
    parts.rotation(model, parts.decoder(model, bias=True, output_bias=False).size)
    parts.may_be_bidirectional(model)
    model.is_a("qwen2", "Qwen2ForCausalLM")


def qwen3(model: Model) -> None:
    router = "mlp.gate" if model.name == "qwen3moe" else None
    parts.rotation(model, parts.decoder(model, router=router, norms=_NORMS).size)
    if not router:
        parts.may_be_bidirectional(model)
        return model.is_a("qwen3", "Qwen3ForCausalLM")
    sizes = {"num_experts": model.experts, "moe_intermediate_size": model.config["intermediate_size"]}
    return model.is_a("qwen3_moe", "Qwen3MoeForCausalLM", norm_topk_prob=True, **sizes)


def qwen35(model: Model) -> None:
    """Also Qwen3-Next, which differs only in the order of some rows. For text, its rotary embedding is a plain one."""
    keys, has_head, shape = model.keys, model.set_head_apart(), parts.heads(model)
    model.norm_offset = 1
    parts.rotation(model, shape.size, may_be_partial=True)
    if keys.raw("attention.recurrent_layers") is None:
        period = keys.integer("full_attention_interval", 4)
        recurs = [(i + 1) % period > 0 for i in range(model.layers)]
    else:
        recurs = keys.array("attention.recurrent_layers", [bool, int], at_least=model.layers)[: model.layers]
    key_heads, value_heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
    if value_heads % key_heads or keys.integer("ssm.inner_size") % value_heads:
        raise keys.error("ssm.time_step_rank", "a multiple of ssm.group_count, and a divisor of ssm.inner_size")
    model.config |= {
        "layer_types": ["linear_attention" if x else "full_attention" for x in recurs],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "rms_norm_eps": parts.epsilon(model),
        "mtp_num_hidden_layers": int(has_head),
    }
    if model.name == "qwen35":
        model.is_a("qwen3_5_text", "Qwen3_5ForCausalLM", intermediate_size=keys.integer("feed_forward_length"))
    else:
        model.is_a(
            "qwen3_5_moe_text",
            "Qwen3_5MoeForCausalLM",
            num_experts=model.experts,
            num_experts_per_tok=parts.experts_per_token(model),
            moe_intermediate_size=keys.integer("expert_feed_forward_length"),
            shared_expert_intermediate_size=keys.integer("expert_shared_feed_forward_length"),
        )

    parts.ends(model)
    for i, layer in model.each_layer():
        _layer(layer, None if recurs[i] else shape)
    if has_head:
        parts.head_inputs(model.head("mtp."), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"))
        _layer(model.head("mtp.layers.0."), shape)


def _layer(layer: Scope, heads: parts.Heads | None) -> None:
    """A recurrent layer has no `heads`."""
    config, mlp = layer.model.config, layer.within("mlp")
    layer.norm("attn_norm", "input_layernorm")
    if heads:
        parts.attention(layer.within("self_attn"), heads, norms=_NORMS, has_gate=True)
    else:
        _gated_delta_net(layer.within("linear_attn"))
    layer.norm("post_attention_norm", "post_attention_layernorm")
    if "num_experts" not in config:
        return parts.mlp(mlp, config["intermediate_size"])
    parts.experts(mlp, "gate", config["moe_intermediate_size"])
    parts.mlp(mlp.within("shared_expert"), config["shared_expert_intermediate_size"], suffix="_shexp")
    return mlp.floats("ffn_gate_inp_shexp.weight", "shared_expert_gate.weight", layer.model.hidden, shape=[1, -1])


def _gated_delta_net(scope: Scope) -> None:
    """In Transformers the value heads of one key head are neighbours. In Qwen3.5's files they are spread out."""
    hidden, config = scope.model.hidden, scope.model.config
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, ratio = config["linear_value_head_dim"], heads // key_heads
    keys, values, taps = key_heads * config["linear_key_head_dim"], heads * size, config["linear_conv_kernel_dim"]
    is_spread = scope.model.name != "qwen3next" and ratio > 1

    def gathered(rows: Rows, per_head: int = 1) -> Rows:
        return rows._replace(swap=(ratio, key_heads, per_head)) if is_spread else rows

    def with_values_gathered(rows: Rows) -> list[Rows]:
        return [rows._replace(stop=2 * keys), gathered(rows._replace(start=2 * keys, stop=2 * keys + values), size)]

    if scope.has("ssm_in.weight"):  # The first files of Qwen3-Next have each key head's four parts together.
        *mixed, gate = _by_key_head(scope, "ssm_in", key_heads, [keys, keys, values, values])
    else:
        qkv, gate = parts.split(scope, "attn_qkv_gate", ("attn_qkv", "attn_gate"), (2 * keys + values, values), hidden)
        mixed = with_values_gathered(qkv)
    if scope.has("ssm_ba.weight"):
        beta, time = _by_key_head(scope, "ssm_ba", key_heads, [heads, heads])
    else:
        beta, time = parts.split(scope, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), (heads, heads), hidden)
    scope.put("in_proj_qkv.weight", *mixed)
    scope.put("in_proj_z.weight", gathered(gate, size))
    scope.put("in_proj_b.weight", gathered(beta))
    scope.put("in_proj_a.weight", gathered(time))
    convolution = scope.rows("ssm_conv1d.weight", 2 * keys + values, taps)
    scope.put("conv1d.weight", *with_values_gathered(convolution), shape=[-1, 1, taps])
    scope.put("dt_bias", gathered(scope.rows("ssm_dt.bias", heads)), shape=[heads])
    scope.put("A_log", gathered(scope.rows("ssm_a", heads)), shape=[heads], is_decay=True, is_float32=True)
    scope.floats("ssm_norm.weight", "norm.weight", size)
    swap = (key_heads, ratio, size) if is_spread else None
    scope.put("out_proj.weight", scope.rows("ssm_out.weight", hidden, values), input_swap=swap)


def _by_key_head(scope: Scope, stem: str, key_heads: int, sizes: list[int]) -> list[Rows]:
    whole = scope.rows(f"{stem}.weight", sum(sizes), scope.model.hidden)
    edges = [sum(sizes[:i]) // key_heads for i in range(len(sizes) + 1)]
    return [whole._replace(start=edges[i], stop=edges[i + 1], runs=key_heads) for i in range(len(sizes))]
