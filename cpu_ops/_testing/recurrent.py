"""Random recurrent layers, each with its float64 reference. The tests and `cpu-ops check` and `bench` share them."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._ops.recurrent import RecurrentBatch, causal_conv, gated_delta_rule, mamba2
from cpu_ops._testing.reference import Expected

Tokens = dict[str, Tensor]  # An op's arguments that have a row for each token.


def batch_of(counts: Sequence[int], seen: Sequence[int], pages: Sequence[int]) -> RecurrentBatch:
    """Request i has counts[i] tokens in this step, and has had seen[i] before."""
    lengths = [count + before for count, before in zip(counts, seen, strict=True)]
    lists = pages, list(itertools.accumulate(counts, initial=0)), lengths
    return RecurrentBatch(*(torch.tensor(x, dtype=torch.int32) for x in lists))


class Layer:
    state_elements: int
    state_dtype: torch.dtype

    def tokens(self, count: int) -> Tokens:
        raise NotImplementedError

    def run(self, tokens: Tokens, state: Tensor, batch: RecurrentBatch) -> Tensor:
        raise NotImplementedError

    def expected(self, tokens: Tokens) -> Expected:
        """For the whole of one request."""
        raise NotImplementedError

    def stale_pages(self, count: int) -> Tensor:
        """They hold NaN, and have gaps between them as vLLM's do."""
        return torch.full((count, self.state_elements + 16), torch.nan, dtype=self.state_dtype)[:, :-16]

    def run_in_steps(self, requests: Sequence[Tokens], steps: Sequence[Sequence[int]]) -> list[Tensor]:
        """Runs steps[s][i] tokens of request i in step s. Returns each request's results."""
        state, pages = self.stale_pages(len(requests) + 1), range(len(requests), 0, -1)
        seen, results = [0] * len(requests), []
        for counts in steps:
            spans = [slice(first, first + count) for first, count in zip(seen, counts, strict=True)]
            parts = list(zip(requests, spans, strict=True))
            tokens = {name: torch.cat([request[name][span] for request, span in parts]) for name in requests[0]}
            results.append(self.run(tokens, state, batch_of(counts, seen, list(pages))).split(list(counts)))
            seen = [span.stop for span in spans]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


class Convolution(Layer):
    def __init__(self, channels: int, width: int, dtype: torch.dtype, *, bias: bool = True, silu: bool = True) -> None:
        self.weight, self.silu = torch.randn(width, channels, dtype=dtype), silu
        self.bias = torch.randn(channels, dtype=dtype) if bias else None
        self.state_elements, self.state_dtype = (width - 1) * channels, dtype

    def tokens(self, count: int) -> Tokens:
        return {"x": torch.randn(count, self.weight.shape[1], dtype=self.weight.dtype)}

    def run(self, tokens: Tokens, state: Tensor, batch: RecurrentBatch) -> Tensor:
        return causal_conv(tokens["x"], self.weight, self.bias, state, batch, silu=self.silu)

    def expected(self, tokens: Tokens) -> Expected:
        width = len(self.weight)
        terms = F.pad(tokens["x"].double(), (0, 0, width - 1, 0)).unfold(0, width, 1) * self.weight.double().t()
        bias = torch.zeros(()) if self.bias is None else self.bias.double()
        total = terms.sum(-1) + bias
        return Expected(F.silu(total) if self.silu else total, (terms.abs().sum(-1) + bias.abs()) * 2**-20)


class Scan(Layer):
    """`rule` is "mamba2" or "gated_delta_rule"."""

    state_dtype, beta_scale = torch.float32, 1.25

    def __init__(
        self, rule: str, heads: int, key_heads: int, key_size: int, value_size: int, dtype: torch.dtype
    ) -> None:
        self.is_mamba, self.dtype = rule == "mamba2", dtype
        self.shapes = {"query": (key_heads, key_size), "key": (key_heads, key_size), "value": (heads, value_size)}
        self.shapes |= dict.fromkeys(["time"] if self.is_mamba else ["time", "beta"], (heads,))  # type: ignore[arg-type]
        self.time_bias, self.decay_rate, self.skip = torch.randn(heads), -torch.rand(heads).square(), torch.randn(heads)
        self.state_elements = heads * key_size * value_size

    def tokens(self, count: int) -> Tokens:
        return {name: torch.randn(count, *shape, dtype=self.dtype) for name, shape in self.shapes.items()}

    def run(self, tokens: Tokens, state: Tensor, batch: RecurrentBatch) -> Tensor:
        query, key, value, time = (tokens[name] for name in ("query", "key", "value", "time"))
        inputs = query, key, value, time, self.time_bias, self.decay_rate
        if self.is_mamba:
            return mamba2(*inputs, self.skip, state, batch)
        return gated_delta_rule(*inputs, tokens["beta"], state, batch, self.beta_scale)

    def expected(self, tokens: Tokens) -> Expected:
        values = tokens["value"].double()
        ratio = values.shape[1] // tokens["key"].shape[1]
        queries, keys = (tokens[name].double().repeat_interleave(ratio, 1)[..., None] for name in ("query", "key"))
        if not self.is_mamba:
            queries, keys = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (queries, keys))
            queries = queries / keys.shape[2] ** 0.5
        steps = F.softplus(tokens["time"].double() + self.time_bias, threshold=50)
        gains = steps if self.is_mamba else tokens["beta"].double().sigmoid() * self.beta_scale

        # `size` follows the magnitudes of all that has been added to the state, which bound its rounding errors.
        state = size = torch.zeros(values.shape[1], keys.shape[2], values.shape[2], dtype=torch.float64)
        results, sizes = [], []
        for query, key, value, step, gain in zip(queries, keys, values, steps, gains, strict=True):
            decay = (step * self.decay_rate).exp()[:, None, None]
            recalled = torch.zeros_like(state) if self.is_mamba else key * state * decay
            state = decay * state + key * ((value - recalled.sum(1)) * gain[:, None])[:, None]
            size = decay * size + key.abs() * ((value.abs() + recalled.abs().sum(1)) * gain[:, None])[:, None]
            skipped = value * self.skip[:, None] * self.is_mamba
            results.append((query * state).sum(1) + skipped)
            sizes.append((query.abs() * size).sum(1) + skipped.abs())
        return Expected(torch.stack(results), torch.stack(sizes) * 2**-18)
