"""The ops of recurrent layers: a causal convolution, Mamba2 and the gated delta rule.

csrc/contract/recurrent.h says what they compute. Each updates `state`, a matrix with one page in each row. The order
of the elements in a page is private, and depends on the ISA.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cpu_ops._runtime.library import fake, ops


@dataclass
class RecurrentBatch:
    """The requests of a step, whose tokens follow each other. All the tensors are int32.

    Attributes:
        pages: [requests]. The page that holds each request's state. No two requests may have the same.
        query_start_loc: [requests + 1]. Where each request's tokens start.
        seq_lens: [requests]. The tokens so far, with those of this step. A request that has no others starts from
            zeros, whatever is in its page.
        drafts: [requests]. How many of each request's last tokens are drafts. Those leave its state as it is.
    """

    pages: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    drafts: Tensor | None = None

    def arguments(self) -> tuple[Tensor | None, ...]:
        return self.pages, self.query_start_loc, self.seq_lens, self.drafts


def save_drafts(saved: Tensor, x: Tensor, batch: RecurrentBatch) -> None:
    """Copies the rows of x that are drafts to the first rows of `saved`."""
    ops._save_drafts.default(saved, x, batch.query_start_loc, batch.drafts)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: RecurrentBatch, *, silu: bool
) -> Tensor:
    """x is [tokens, channels], `weight` [width, channels] and `state` [pages, (width - 1) * channels]."""
    return ops._causal_conv.default(x, weight, bias, silu, state, *batch.arguments())


def mamba2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time: Tensor,
    time_bias: Tensor,
    decay_rate: Tensor,
    skip: Tensor,
    state: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    """Returns [tokens, heads, value_size]. In the paper's names, the arguments are C, B, x, dt, dt's bias, A and D.

    Args:
        query, key: [tokens, key_heads, key_size]
        value: [tokens, heads, value_size]
        time: [tokens, heads]
        time_bias, decay_rate, skip: [heads], best in float32.
        state: float32 [pages, heads * key_size * value_size]
    """
    return ops._mamba2.default(query, key, value, time, time_bias, decay_rate, skip, state, *batch.arguments())


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time: Tensor,
    time_bias: Tensor,
    decay_rate: Tensor,
    beta: Tensor,
    state: Tensor,
    batch: RecurrentBatch,
    beta_scale: float = 1.0,
) -> Tensor:
    """As `mamba2`. `beta` is [tokens, heads], before its sigmoid and scale. The op normalises the queries and keys."""
    inputs = query, key, value, time, time_bias, decay_rate, beta
    return ops._gated_delta_rule.default(*inputs, state, *batch.arguments(), beta_scale)


# Only vLLM's layers call these, and never where gradients are wanted.
@fake("_causal_conv", returns_floats=False)
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("_save_drafts", returns_floats=False)
def _(*args: Any) -> None:
    return None


@fake("_mamba2", returns_floats=False)
@fake("_gated_delta_rule", returns_floats=False)
def _(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return value.new_empty(value.shape)
