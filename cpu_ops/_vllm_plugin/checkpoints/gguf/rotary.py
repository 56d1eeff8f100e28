"""A model's rotary embedding, as the parameters of Transformers."""

import math
from typing import Any

import torch

from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys

# vLLM works out the rotation of every position in advance. Real models have at most half as many.
_MOST_POSITIONS = 1 << 23


def base(keys: Keys, name: str = "rope.freq_base") -> float:
    return keys.number(name, 1e4, least=2, most=10**12)


def config(keys: Keys, head: int, divisors: StoredTensor | None) -> dict[str, Any]:
    """`divisors` is the tensor rope_freqs, if the file has it."""
    keys.refuse_unless({"rope.dimension_count": head, "rope.dimension_count_swa": head, "rope.section_order": "tyxz"})
    context, kind = keys.integer("context_length", most=_MOST_POSITIONS), keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.error("rope.scaling.type", "none, linear or yarn for cpu-ops")
    factor_key = "rope.scale_linear" if keys.raw("rope.scaling.factor") is None else "rope.scaling.factor"
    factor = 1.0 if kind == "none" else keys.number(factor_key, 0) or 1.0
    unscaled = keys.integer("rope.scaling.original_context_length", 0, least=0) if kind == "yarn" else 0
    unscaled = unscaled or context
    if not 1 <= factor <= (1 if divisors else _MOST_POSITIONS / unscaled):
        raise keys.error(factor_key, f"1 with rope_freqs.weight, or else give 1 to {_MOST_POSITIONS:,} positions")

    rope: dict[str, Any] = {"rope_theta": base(keys), "rope_type": "default"}
    if kind == "yarn" and not divisors:
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": unscaled}
        rope |= _yarn_options(keys, factor)
        return {"max_position_embeddings": min(context, int(unscaled * factor)), "rope_parameters": rope}
    keys.refuse_unless({"rope.scaling.attn_factor": 1})
    if divisors:
        rope |= _llama3_scaling(rope["rope_theta"], head, divisors)
    elif factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    return {"max_position_embeddings": context, "rope_parameters": rope}


def _yarn_options(keys: Keys, factor: float) -> dict[str, float]:
    betas = {name: keys.number(f"rope.scaling.yarn_{name}", 0) for name in ("beta_fast", "beta_slow")}
    # The file's factor multiplies YaRN's own, and that of Transformers replaces it.
    gain = keys.number("rope.scaling.attn_factor", 1, least=0.01, most=100) * (1 + 0.1 * math.log(factor))
    return {name: beta for name, beta in betas.items() if beta} | {"attention_factor": gain}


def _llama3_scaling(theta: float, head: int, stored: StoredTensor) -> dict[str, Any]:
    """A file holds only the divisor of each frequency. This finds the parameters that give those."""
    divisors = stored.floats().float()
    factor, context, low, high = divisors.max().item(), 8192, 1.0, 4.0
    turns = context / (2 * math.pi) * theta ** -(torch.arange(0, head, 2) / head)
    unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
    expected = 1 / (unscaled_share + (1 - unscaled_share) / factor)
    if divisors.shape != expected.shape or not (1 <= factor < 1e6 and torch.allclose(divisors, expected, rtol=1e-3)):
        raise ValueError("rope_freqs.weight scales the rotary embedding otherwise than Llama 3 does")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }
