"""The ops of multi-head latent attention, whose cache holds one vector for each token, shared by all heads."""

from typing import Any

from torch import Tensor

from cpu_ops._ops.moe import Experts
from cpu_ops._runtime.library import fake, ops


def latent_attention(
    query: Tensor,
    latent: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    *,
    rope_size: int,
    scale: float,
) -> Tensor:
    """Writes `latent` to the cache, and then attends causally. Returns [tokens, heads, head_size - rope_size].

    A token's key is its latent, and its value is that without the last `rope_size` elements. The arguments that are
    not listed are those of `write_kv_cache` and `paged_attention`.

    Args:
        query: [tokens, heads, head_size]
        latent: [tokens, head_size]
        cache: [num_blocks, block_size, head_size]
    """
    batch = slot_mapping, block_table, query_start_loc, seq_lens
    return ops._latent_attention.default(query, latent, cache, *batch, rope_size, scale)


@fake("_latent_attention", returns_floats=False)
def _(query: Tensor, *args: Any) -> Tensor:
    *_, rope_size, _scale = args
    return query.new_empty(*query.shape[:2], query.shape[2] - rope_size)


def per_head_linear(x: Tensor, weights: Experts, n: int) -> Tensor:
    """Takes x [tokens, heads, K] and a weight [n, K] for each head, from `pack_experts`. Returns [tokens, heads, n]."""
    return ops._batched_linear.default(x.transpose(0, 1).contiguous(), weights.weight._data, n).transpose(0, 1)


@fake("_batched_linear")
def _(x: Tensor, weight: Tensor, n: int) -> Tensor:
    return x.new_empty(*x.shape[:2], n)
