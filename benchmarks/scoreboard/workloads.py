"""The workloads, and the fastest that the machine could run the first four. All figures are in tokens a second."""

import functools
from dataclasses import dataclass
from typing import Any

from cpu_ops._cli.timing.rounds import Figures

LONG_PROMPT, PROMPT, OUTPUT, REQUESTS = 512, 128, 32, 16
DOCUMENT = 4000

PREFILL = f"Prefill of {LONG_PROMPT} tokens"
DECODE_ONE = "Decode, one request"
DECODE_MANY = f"Decode, {REQUESTS} requests"
SERVE = f"{REQUESTS} prompts, {PROMPT} in and {OUTPUT} out"
WORKLOADS = (PREFILL, DECODE_ONE, DECODE_MANY, SERVE)
LONG_PREFILL, LONG_DECODE = f"Prefill of {DOCUMENT:,}", "Decode after it"

# This alone is no speed.
PEAK = "Engine's peak, GB"


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def is_dense(config: Any) -> bool:
    """Whether every layer is attention and one MLP, which is what `Sizes` counts."""
    has_experts = any("experts" in key and count for key, count in config.to_dict().items())
    return not has_experts and all("attention" in x and "linear" not in x for x in getattr(config, "layer_types", ()))


@dataclass(frozen=True)
class Sizes:
    """What one token costs, in a dense model with a gated MLP. The first three fields count multiply-adds."""

    layers: int
    head: int
    attention: int  # For each token of context.
    cache_bytes: int  # For each token of context.
    bytes_per_weight: float

    @classmethod
    def of(cls, config: Any, bytes_per_weight: float = 2) -> "Sizes":
        width, count, head_size = config.hidden_size, config.num_hidden_layers, head_size_of(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        layer = width * (2 * (heads + kv_heads) * head_size + 3 * config.intermediate_size)
        attention, cache_bytes = count * 2 * heads * head_size, count * 2 * kv_heads * head_size * 2
        return cls(count * layer, width * config.vocab_size, attention, cache_bytes, bytes_per_weight)

    def step_seconds(self, requests: int, tokens: int, context: int, peak: float, bandwidth: float) -> float:
        """The slower of a step's arithmetic and its reading of weights, keys and values.

        Each request has `tokens` new tokens, which end a context of `context`, and one of which is sampled.
        """
        seen = sum(range(context - tokens + 1, context + 1))
        flops = 2 * requests * (tokens * self.layers + self.head + seen * self.attention)
        read = self.bytes_per_weight * (self.layers + self.head) + requests * context * self.cache_bytes
        return max(flops / peak, read / bandwidth)

    def limits(self, peak: float, bandwidth: float) -> Figures:
        """`peak` is in floating-point operations a second, and `bandwidth` in bytes a second."""
        seconds = functools.partial(self.step_seconds, peak=peak, bandwidth=bandwidth)
        one, many = (sum(seconds(n, 1, PROMPT + i) for i in range(1, OUTPUT)) for n in (1, REQUESTS))
        return {
            PREFILL: LONG_PROMPT / seconds(1, LONG_PROMPT, LONG_PROMPT),
            DECODE_ONE: (OUTPUT - 1) / one,
            DECODE_MANY: REQUESTS * (OUTPUT - 1) / many,
            SERVE: REQUESTS * (PROMPT + OUTPUT) / (seconds(REQUESTS, PROMPT, PROMPT) + many),
        }
