"""The hybrids of attention with Mamba2 or with a short convolution. A layer with no KV heads has no attention."""

from typing import NamedTuple

from cpu_ops._vllm_plugin.checkpoints.gguf import rotary
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures import parts
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model, Scope


def _attending_layers(model: Model) -> tuple[list[bool], parts.Heads]:
    counts = model.keys.per_layer("attention.head_count_kv", model.layers)
    if len(set(counts) - {0}) != 1:
        raise model.keys.error("attention.head_count_kv", "the same in all layers that have attention, for cpu-ops")
    return list(map(bool, counts)), parts.heads(model, max(counts))


class _Mamba(NamedTuple):
    inner: int
    heads: int
    groups: int
    state: int
    taps: int
    has_bias: bool

    @staticmethod
    def of(model: Model) -> "_Mamba":
        names = ("inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel")
        inner, heads, groups, state, taps = (model.keys.integer(f"ssm.{name}") for name in names)
        if inner % heads or heads % groups:
            raise model.keys.error(
                "ssm.time_step_rank", "a multiple of ssm.group_count, and a divisor of ssm.inner_size"
            )
        return _Mamba(inner, heads, groups, state, taps, any(x.endswith("ssm_conv1d.bias") for x in model.stored))

    def take(self, scope: Scope) -> None:
        hidden, channels = scope.model.hidden, self.inner + 2 * self.groups * self.state
        scope.linear("ssm_in", "in_proj", self.inner + channels + self.heads, hidden)
        scope.floats("ssm_conv1d.weight", "conv1d.weight", channels, self.taps, shape=[channels, 1, self.taps])
        if self.has_bias:
            scope.floats("ssm_conv1d.bias", "conv1d.bias", channels)
        scope.floats("ssm_dt.bias", "dt_bias", self.heads)
        scope.floats("ssm_a", "A_log", self.heads, 1, is_decay=True, is_float32=True)
        scope.floats("ssm_d", "D", self.heads, 1)
        scope.floats("ssm_norm.weight", "norm.weight", self.groups, self.inner // self.groups)
        scope.linear("ssm_out", "out_proj", hidden, self.inner)


def granite_hybrid(model: Model) -> None:
    keys, hidden, mamba, (attends, shape) = model.keys, model.hidden, _Mamba.of(model), _attending_layers(model)
    if mamba.inner % hidden:
        raise keys.error("ssm.inner_size", "a multiple of embedding_length for cpu-ops")
    width, bias = keys.integer("feed_forward_length"), parts.has_attention_bias(model)
    shared_width = width
    if model.experts:
        shared_width = keys.integer("expert_shared_feed_forward_length", 0, least=0)
    elif model.has("blk.0.ffn_up.weight"):  # The key is that of experts, which this model does not have.
        shared_width = model.tensor("blk.0.ffn_up.weight").shape[0]
    parts.rotation(model, shape.size)
    model.is_a(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        layer_types=["full_attention" if x else "linear_attention" for x in attends],
        position_embedding_type="rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        attention_bias=bias,
        intermediate_size=width,
        shared_intermediate_size=shared_width,
        num_local_experts=model.experts,
        num_experts_per_tok=model.experts and parts.experts_per_token(model),
        mamba_expand=mamba.inner // hidden,
        mamba_n_heads=mamba.heads,
        mamba_d_head=mamba.inner // mamba.heads,
        mamba_n_groups=mamba.groups,
        mamba_d_state=mamba.state,
        mamba_d_conv=mamba.taps,
        mamba_conv_bias=mamba.has_bias,
        rms_norm_eps=parts.epsilon(model),
        **parts.granite_multipliers(model, shape.size),
    )
    parts.ends(model)
    suffix = "_shexp" if model.experts else ""
    for i, layer in model.each_layer():
        layer.norm("attn_norm", "input_layernorm")
        if attends[i]:
            parts.attention(layer.within("self_attn"), shape, interleaved=True, bias=bias)
        else:
            mamba.take(layer.within("mamba"))
        layer.norm("ffn_norm", "post_attention_layernorm")
        if model.experts:
            parts.experts(layer, "block_sparse_moe.router.layer", width)
        if shared_width:
            halves = (layer.rows(f"ffn_{x}{suffix}.weight", shared_width, hidden) for x in ("gate", "up"))
            layer.put("shared_mlp.input_linear.weight", *halves)
            layer.linear(f"ffn_down{suffix}", "shared_mlp.output_linear", hidden, shared_width)


def nemotron_h(model: Model) -> None:
    """Each of its layers is one of Mamba2, attention and an MLP. It has no rotary embedding."""
    keys = model.keys
    if model.set_head_apart():  # We do not draft with this one.
        model.skip(*(name for name in model.stored if name.startswith(f"blk.{model.layers}.")))
    mamba, (attends, shape) = _Mamba.of(model), _attending_layers(model)
    widths = keys.per_layer("feed_forward_length", model.layers)
    if len(set(widths) - {0}) > 1:
        raise keys.error("feed_forward_length", "the same in all layers that have an MLP, for cpu-ops")
    mlp_kind = "moe" if model.experts else "mlp"
    kinds = [
        mlp_kind if w else "full_attention" if a else "linear_attention" for w, a in zip(widths, attends, strict=True)
    ]
    name = "attention.layer_norm_rms_epsilon"
    model.is_a(
        "nemotron_h",
        "NemotronHForCausalLM",
        layers_block_type=kinds,
        max_position_embeddings=rotary.positions(keys),
        intermediate_size=max(widths),
        layer_norm_epsilon=keys.number(name if keys.raw(name) else "attention.layer_norm_epsilon", most=1),
        mamba_num_heads=mamba.heads,
        mamba_head_dim=mamba.inner // mamba.heads,
        n_groups=mamba.groups,
        ssm_state_size=mamba.state,
        conv_kernel=mamba.taps,
        use_conv_bias=mamba.has_bias,
    )
    parts.ends(model, "backbone.embeddings", "backbone.norm_f", can_tie=False)
    for i, layer in model.each_layer("backbone.layers"):
        layer.norm("attn_norm", "norm")
        mixer = layer.within("mixer")
        if kinds[i] == "linear_attention":
            mamba.take(mixer)
        elif kinds[i] == "full_attention":
            parts.attention(mixer, shape, interleaved=True)
        elif kinds[i] == "mlp":
            parts.mlp(mixer, widths[i], (None, "up_proj", "down_proj"))
        else:
            _nemotron_experts(mixer)


def _nemotron_experts(scope: Scope) -> None:
    model = scope.model
    latent = model.keys.integer("moe_latent_size", 0, least=0)
    shared = model.keys.integer("expert_shared_feed_forward_length")
    model.config |= parts.routing(model)
    model.config |= {"moe_latent_size": latent or None, "moe_shared_expert_intermediate_size": shared}
    parts.experts(scope, "gate", model.config["moe_intermediate_size"], inputs=latent, is_gated=False)
    parts.choice_bias(scope)
    parts.mlp(scope.within("shared_experts"), shared, (None, "up_proj", "down_proj"), "_shexp")
    if latent:
        scope.linear("ffn_latent_down", "fc1_latent_proj", latent, model.hidden)
        scope.linear("ffn_latent_up", "fc2_latent_proj", model.hidden, latent)


def lfm2(model: Model) -> None:
    keys, hidden, (attends, shape) = model.keys, model.hidden, _attending_layers(model)
    width, taps = keys.integer("feed_forward_length"), keys.integer("shortconv.l_cache")
    keys.refuse_unless({"attention.sliding_window": 0})
    parts.rotation(model, shape.size)
    model.config |= {
        "layer_types": ["full_attention" if x else "conv" for x in attends],
        "intermediate_size": width,
        "conv_L_cache": taps,
        "conv_dim": hidden,
        "norm_eps": parts.epsilon(model),
        "tie_word_embeddings": True,
    }
    dense_layers = model.layers
    if model.name == "lfm2":
        model.is_a("lfm2", "Lfm2ForCausalLM", block_dim=hidden, block_auto_adjust_ff_dim=False)
    else:
        keys.refuse_unless({"expert_gating_func": 2})  # The sigmoid.
        dense_layers = keys.integer("leading_dense_block_count", 0, least=0, most=model.layers)
        model.is_a(
            "lfm2_moe",
            "Lfm2MoeForCausalLM",
            num_dense_layers=dense_layers,
            num_experts=model.experts,
            num_experts_per_tok=parts.experts_per_token(model),
            moe_intermediate_size=keys.integer("expert_feed_forward_length"),
            routed_scaling_factor=keys.number("expert_weights_scale", 0) or 1.0,
        )

    model.whole().linear("token_embd", "model.embed_tokens", model.vocabulary, hidden)
    model.whole().norm("token_embd_norm", "model.embedding_norm")
    for i, layer in model.each_layer():
        layer.norm("attn_norm", "operator_norm")
        if attends[i]:
            names, norms = ("q_proj", "k_proj", "v_proj", "out_proj"), ("q_layernorm", "k_layernorm")
            parts.attention(layer.within("self_attn"), shape, names=names, norms=norms)
        else:
            layer.linear("shortconv.in_proj", "conv.in_proj", 3 * hidden, hidden)
            layer.floats("shortconv.conv.weight", "conv.conv.weight", hidden, taps, shape=[hidden, 1, taps])
            layer.linear("shortconv.out_proj", "conv.out_proj", hidden, hidden)
        layer.norm("ffn_norm", "ffn_norm")
        mlp = layer.within("feed_forward")
        if i < dense_layers:
            parts.mlp(mlp, width, ("w1", "w3", "w2"))
        else:
            parts.experts(mlp, "gate", model.config["moe_intermediate_size"])
            parts.choice_bias(mlp, "expert_bias")
