"""The parts that architectures share. Each takes its tensors, and some also read their keys into the configuration."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpu_ops._vllm_plugin.checkpoints.gguf import rotary
from cpu_ops._vllm_plugin.checkpoints.gguf.architectures.model import Model, Scope
from cpu_ops._vllm_plugin.checkpoints.gguf.sources import Rows


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def heads(model: Model, kv_heads: int | None = None) -> Heads:
    """`kv_heads` is for a model that has them in only some of its layers."""
    keys = model.keys
    count = keys.integer("attention.head_count")
    kv_heads = kv_heads or keys.integer("attention.head_count_kv", count)
    if count % kv_heads:
        raise keys.error("attention.head_count_kv", f"a divisor of the {count} heads")
    if (size := keys.integer("attention.key_length", model.hidden // count)) % 2 or not size:
        raise ValueError(f"its heads have {size} elements, which the rotary embedding cannot pair")
    others = ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa")
    keys.refuse_unless({name: size for name in others if name not in keys.asked})
    model.config |= {"num_attention_heads": count, "num_key_value_heads": kv_heads, "head_dim": size}
    return Heads(count, kv_heads, size)


def rotation(model: Model, head_size: int, **options: Any) -> dict[str, Any]:
    """Returns the rotary embedding's parameters, which are in the configuration too."""
    model.skip("rope_freqs.weight")
    model.config |= rotary.config(model.keys, head_size, model.stored.get("rope_freqs.weight"), **options)
    return model.config["rope_parameters"]


def epsilon(model: Model) -> float:
    return model.keys.number("attention.layer_norm_rms_epsilon", most=1)


def may_be_bidirectional(model: Model) -> None:
    if not model.keys.flag("attention.causal", True):
        model.config["is_causal"] = False


def ends(
    model: Model, embedding: str = "model.embed_tokens", norm: str = "model.norm", *, can_tie: bool = True
) -> None:
    """The embedding, the last norm and the LM head. `can_tie` says whether vLLM's class can use one for both."""
    whole, has_head = model.whole(), model.has("output.weight")
    whole.linear("token_embd", embedding, model.vocabulary, model.hidden)
    whole.norm("output_norm", norm)
    if has_head or not can_tie:
        whole.linear("output" if has_head else "token_embd", "lm_head", model.vocabulary, model.hidden)
    model.config["tie_word_embeddings"] = can_tie and not has_head


def split(scope: Scope, merged: str, stems: Sequence[str], sizes: Sequence[int], *other_axes: int) -> list[Rows]:
    """The weights of `stems`, which a file may hold one after another in `merged`. With no other axes, the biases."""
    kind = "weight" if other_axes else "bias"
    if not scope.has(f"{merged}.{kind}"):
        return [scope.rows(f"{stem}.{kind}", size, *other_axes) for stem, size in zip(stems, sizes, strict=True)]
    whole = scope.rows(f"{merged}.{kind}", sum(sizes), *other_axes)
    return [whole._replace(start=a, stop=b) for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def attention(
    scope: Scope,
    shape: Heads,
    *,
    interleaved: bool = False,
    bias: bool = False,
    output_bias: bool | None = None,
    norms: Sequence[str] = (),
    names: Sequence[str] = ("q_proj", "k_proj", "v_proj", "o_proj"),
    has_gate: bool = False,
) -> None:
    """The projections of attention.

    Args:
        interleaved: Whether the rows of a head's queries and keys alternate between its two halves, as llama.cpp's
            rotary embedding takes them in some architectures.
        output_bias: By default, as `bias`.
        norms: The modules that normalise the queries and the keys, if any do.
        has_gate: Whether each head's queries are followed by as many rows of a gate.
    """
    hidden, width = scope.model.hidden, shape.queries * shape.size
    sizes, stems = [width * (1 + has_gate), *[shape.keys * shape.size] * 2], ("attn_q", "attn_k", "attn_v")
    swaps = [(shape.size // 2, 2, 1) if interleaved else None] * 2 + [None]
    for name, rows, swap in zip(names, split(scope, "attn_qkv", stems, sizes, hidden), swaps, strict=False):
        scope.put(f"{name}.weight", rows._replace(swap=swap))
    for name, rows, swap in zip(names, split(scope, "attn_qkv", stems, sizes) if bias else (), swaps, strict=False):
        scope.put(f"{name}.bias", rows._replace(swap=swap), shape=[-1])
    scope.linear("attn_output", names[3], hidden, width, bias=bias if output_bias is None else output_bias)
    for stem, module in zip(("attn_q_norm", "attn_k_norm"), norms, strict=False):
        scope.norm(stem, module, shape.size)


def has_attention_bias(model: Model) -> bool:
    return any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in model.stored)


def mlp(
    scope: Scope, width: int, names: Sequence[str | None] = ("gate_proj", "up_proj", "down_proj"), suffix: str = ""
) -> None:
    """A shared expert has the suffix "_shexp". An MLP with no gate has None for its name."""
    hidden = scope.model.hidden
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    for name, (stem, shape) in zip(names, shapes.items(), strict=True):
        if name:
            scope.linear(f"ffn_{stem}{suffix}", name, *shape)


def experts_per_token(model: Model) -> int:
    if not model.experts:
        raise model.keys.error("expert_count", "at least 1")
    return model.keys.integer("expert_used_count", most=model.experts)


def experts(
    scope: Scope, router: str, width: int, *, inputs: int = 0, is_gated: bool = True, bias: bool = False
) -> None:
    """`inputs` is the width of an expert's input and output, if that is not the model's."""
    count, hidden = scope.model.experts, scope.model.hidden
    scope.floats("ffn_gate_inp.weight", f"{router}.weight", count, hidden, shape=[count, hidden])
    inputs = inputs or hidden
    shapes = {"gate": (width, inputs), "up": (width, inputs)} if is_gated else {"up": (width, inputs)}
    if is_gated and scope.has("ffn_gate_up_exps.weight"):
        shapes = {"gate_up": (2 * width, inputs)}
    for name, (n, k) in (shapes | {"down": (inputs, width)}).items():
        scope.rows(f"ffn_{name}_exps.weight", count, n, k)
        if bias:
            scope.rows(f"ffn_{name}_exps.bias", count, n)
    if bias:
        scope.floats("ffn_gate_inp.bias", f"{router}.bias", count)


def choice_bias(scope: Scope, name: str = "gate.e_score_correction_bias") -> None:
    """What is added to the experts' scores while they are chosen."""
    scope.floats("exp_probs_b.bias", name, scope.model.experts, is_float32=True)


def routing(model: Model) -> dict[str, Any]:
    """DeepSeek's way to choose experts, under the names that the models which have taken it over use too."""
    keys, per_token = model.keys, experts_per_token(model)
    groups = keys.integer("expert_group_count", 0, least=0, most=model.experts) or 1
    used = keys.integer("expert_group_used_count", 0, least=0, most=groups) or groups
    if model.experts % groups or per_token > model.experts // groups * used:
        raise keys.error("expert_group_count", f"a divisor of the experts that leaves {per_token} to choose from")
    return {
        "n_routed_experts": model.experts,
        "num_experts_per_tok": per_token,
        "n_group": groups,
        "topk_group": used,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
    }


def decoder(model: Model, *, router: str | None = None, is_sandwich: bool = False, **of_attention: Any) -> Heads:
    """All of a model whose layers are Llama's. With `router`, its MLPs are experts."""
    keys, shape = model.keys, heads(model)
    of_experts = router and keys.integer("expert_feed_forward_length", 0, least=0)
    width = of_experts or keys.integer("feed_forward_length")
    # Transformers has biases for all four projections of attention or for none, except in Qwen2.
    of_attention.setdefault("bias", has_attention_bias(model))
    model.config |= {"intermediate_size": width, "rms_norm_eps": epsilon(model), "attention_bias": of_attention["bias"]}
    if router:
        model.config |= {"num_local_experts": model.experts, "num_experts_per_tok": experts_per_token(model)}
    ends(model)
    for _, layer in model.each_layer():
        layer.norm("attn_norm", "input_layernorm")
        attention(layer.within("self_attn"), shape, **of_attention)
        if is_sandwich:
            sandwich_norms(layer)
        else:
            layer.norm("ffn_norm", "post_attention_layernorm")
        experts(layer, router, width) if router else mlp(layer.within("mlp"), width)
    return shape


def sandwich_norms(layer: Scope) -> None:
    """Gemma's, from its second generation on."""
    layer.norm("post_attention_norm", "post_attention_layernorm")
    layer.norm("ffn_norm", "pre_feedforward_layernorm")
    layer.norm("post_ffw_norm", "post_feedforward_layernorm")


def sliding_layers(model: Model, default_period: int) -> list[bool]:
    """The file says it of each layer, or gives the period of those with full attention. With 0 there are none."""
    keys, name = model.keys, "attention.sliding_window_pattern"
    if isinstance(keys.raw(name), list):
        return list(map(bool, keys.array(name, [bool, int], at_least=model.layers)[: model.layers]))
    period = keys.integer(name, default_period, least=0)
    return [not period or (i + 1) % period > 0 for i in range(model.layers)]


def layer_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if x else "full_attention" for x in slides]


def granite_multipliers(model: Model, head_size: int) -> dict[str, Any]:
    keys = model.keys
    return {
        "attention_multiplier": keys.number("attention.scale", 0) or head_size**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 1.0, least=1e-6),
    }


def head_inputs(scope: Scope, names: Sequence[str], *, is_plain: bool = False) -> None:
    """What an MTP head has beside a decoder layer: norms of the embedding and the state, their merger, a last norm.

    `is_plain` says that vLLM's merger is a linear layer of torch's, which takes only floats.
    """
    hidden = scope.model.hidden
    scope.norm("nextn.enorm", names[0])
    scope.norm("nextn.hnorm", names[1])
    merger = scope.rows("nextn.eh_proj.weight", hidden, 2 * hidden)
    scope.put(f"{names[2]}.weight", merger, shape=[hidden, 2 * hidden] if is_plain else None)
    if scope.has("nextn.shared_head_norm.weight"):
        scope.norm("nextn.shared_head_norm", names[3])
    else:
        scope.put(f"{names[3]}.weight", Rows("output_norm.weight"), shape=[-1], added=scope.model.norm_offset)
    # These are copies of the target's, which vLLM gives the head.
    scope.skip("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")
