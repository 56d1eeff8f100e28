"""A model's rotary embedding, as the parameters of Transformers."""

import math
from typing import Any

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys

# vLLM works out the rotation of every position in advance. Real models have at most half as many.
_MOST_POSITIONS = 1 << 23


def base(keys: Keys, name: str = "rope.freq_base") -> float:
    return keys.number(name, 1e4, least=2, most=10**12)


def positions(keys: Keys) -> int:
    return keys.integer("context_length", most=_MOST_POSITIONS)


def divisors(stored: StoredTensor, pairs: int) -> Tensor:
    """Reads a tensor that has a divisor for each frequency."""
    values = stored.floats().float()
    if stored.shape != [pairs] or not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"{stored.name} scales the rotary embedding otherwise than by {pairs} positive numbers")
    return values


def config(
    keys: Keys,
    head: int,
    frequencies: StoredTensor | None,
    *,
    may_be_partial: bool = False,
    long_rope: bool = False,
    yarn_damping: float = 0,
) -> dict[str, Any]:
    """Returns the configuration's `rope_parameters` and `max_position_embeddings`.

    Args:
        frequencies: The tensor rope_freqs, if the file has it.
        may_be_partial: Whether the model can rotate only the start of a head.
        long_rope: Whether it has Phi-3's two sets of divisors, which the caller adds.
        yarn_damping: Mistral's factor, by which YaRN's gain is taken back.
    """
    rotated = keys.integer("rope.dimension_count", head, least=2, most=head) if may_be_partial else head
    same = dict.fromkeys(("rope.dimension_count", "rope.dimension_count_swa"), rotated // 2 * 2)
    keys.refuse_unless(same | {"rope.section_order": "tyxz"})
    rope: dict[str, Any] = {"rope_theta": base(keys), "rope_type": "default"}
    if may_be_partial:  # It is a little over, since its users round down.
        rope["partial_rotary_factor"] = rotated / head if rotated / head * head == rotated else (rotated + 0.1) / head
    if not long_rope:
        return _scaled(keys, rope, rotated, frequencies, yarn_damping)
    unscaled, gain = keys.integer("rope.scaling.original_context_length"), _attention_gain(keys)
    rope |= {"rope_type": "longrope", "original_max_position_embeddings": unscaled}
    return {
        "max_position_embeddings": positions(keys),
        "rope_parameters": rope | {"short_mscale": gain, "long_mscale": gain},
    }


def proportional(keys: Keys, head: int, frequencies: StoredTensor) -> dict[str, Any]:
    """Gemma 4's, which leaves the slowest pairs alone. The file divides their frequencies by a huge number."""
    keys.refuse_unless({"rope.dimension_count": head, "rope.scaling.type": "none"})
    values = divisors(frequencies, head // 2)
    rotated = int((values == 1).sum())
    if not (values[rotated:] > 1e20).all():
        raise ValueError("rope_freqs.weight scales the rotary embedding otherwise than Gemma 4 does")
    return {"rope_type": "proportional", "rope_theta": base(keys), "partial_rotary_factor": 2 * rotated / head}


def _attention_gain(keys: Keys) -> float:
    return keys.number("rope.scaling.attn_factor", 1, least=0.01, most=100)


def _scaled(
    keys: Keys, rope: dict[str, Any], head: int, frequencies: StoredTensor | None, yarn_damping: float
) -> dict[str, Any]:
    context, kind = positions(keys), keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.error("rope.scaling.type", "none, linear or yarn for cpu-ops")
    factor_key = "rope.scale_linear" if keys.raw("rope.scaling.factor") is None else "rope.scaling.factor"
    factor = 1.0 if kind == "none" else keys.number(factor_key, 0) or 1.0
    unscaled = keys.integer("rope.scaling.original_context_length", 0, least=0) if kind == "yarn" else 0
    unscaled = unscaled or context
    if not 1 <= factor <= (1 if frequencies else _MOST_POSITIONS / unscaled):
        raise keys.error(factor_key, f"1 with rope_freqs.weight, or else give 1 to {_MOST_POSITIONS:,} positions")

    if kind == "yarn" and not frequencies:
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": unscaled}
        rope |= _yarn_options(keys, factor, yarn_damping)
        return {"max_position_embeddings": min(context, int(unscaled * factor)), "rope_parameters": rope}
    keys.refuse_unless({"rope.scaling.attn_factor": 1})
    if frequencies:
        rope |= _llama3_scaling(rope["rope_theta"], head, frequencies)
    elif factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    return {"max_position_embeddings": context, "rope_parameters": rope}


def _yarn_options(keys: Keys, factor: float, damping: float) -> dict[str, float]:
    betas = {name: keys.number(f"rope.scaling.yarn_{name}", 0) for name in ("beta_fast", "beta_slow")}
    # The file's factor multiplies YaRN's own, and that of Transformers replaces it.
    gain = _attention_gain(keys) * (1 + 0.1 * math.log(factor)) / (1 + 0.1 * damping * math.log(factor))
    options = {name: beta for name, beta in betas.items() if beta} | {"attention_factor": gain}
    name = "rope.scaling.yarn_truncate"
    return options if keys.raw(name) is None else options | {"truncate": keys.flag(name, True)}


def _llama3_scaling(theta: float, head: int, stored: StoredTensor) -> dict[str, Any]:
    """A file holds only the divisor of each frequency. This finds the parameters that give those."""
    values = divisors(stored, head // 2)
    factor, context, low, high = values.max().item(), 8192, 1.0, 4.0
    turns = context / (2 * math.pi) * theta ** -(torch.arange(0, head, 2) / head)
    unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
    expected = 1 / (unscaled_share + (1 - unscaled_share) / factor)
    if not (1 <= factor < 1e6 and torch.allclose(values, expected, rtol=1e-3)):
        raise ValueError("rope_freqs.weight scales the rotary embedding otherwise than Llama 3 does")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }
