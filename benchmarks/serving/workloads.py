"""The four workloads, and the fastest that the machine could run each. All figures are in tokens a second."""

from dataclasses import dataclass
from typing import Any

from cpu_ops._cli.timing.rounds import Figures

LONG_PROMPT, PROMPT, OUTPUT, REQUESTS = 512, 128, 32, 16

PREFILL = f"Prefill of {LONG_PROMPT} tokens"
DECODE_ONE = "Decode, one request"
DECODE_MANY = f"Decode, {REQUESTS} requests"
SERVE = f"{REQUESTS} prompts, {PROMPT} in and {OUTPUT} out"
WORKLOADS = (PREFILL, DECODE_ONE, DECODE_MANY, SERVE)


@dataclass(frozen=True)
class Sizes:
    """The multiply-adds that one token costs, in a dense model with a gated MLP."""

    layers: int
    head: int
    attention: int  # For each token of context.

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        width, heads = config.hidden_size, config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or width // heads
        layer = width * (2 * (heads + config.num_key_value_heads) * head_size + 3 * config.intermediate_size)
        count = config.num_hidden_layers
        return cls(count * layer, width * config.vocab_size, count * 2 * heads * head_size)

    def flops(self, first: int, tokens: int, sampled: int) -> int:
        """The cost of `tokens` tokens from position `first` on, of which `sampled` go through the LM head."""
        seen = sum(range(first + 1, first + tokens + 1))
        return 2 * (tokens * self.layers + sampled * self.head + seen * self.attention)

    def limits(self, flops_per_second: float, bytes_per_second: float) -> Figures:
        """Decoding one request is bound by reading every 16-bit weight in each step. The rest are bound by compute."""
        return {
            PREFILL: flops_per_second * LONG_PROMPT / self.flops(0, LONG_PROMPT, 1),
            DECODE_ONE: bytes_per_second / (2 * (self.layers + self.head)),
            DECODE_MANY: flops_per_second * (OUTPUT - 1) / self.flops(PROMPT, OUTPUT - 1, OUTPUT - 1),
            SERVE: flops_per_second * (PROMPT + OUTPUT) / self.flops(0, PROMPT + OUTPUT - 1, OUTPUT),
        }
