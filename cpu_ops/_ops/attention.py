"""Attention, over a paged KV cache or over dense tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from cpu_ops import _providers
from cpu_ops._runtime.library import FLOAT_DTYPES, define, fake, ops

BLOCK_MULTIPLE = 16
MAX_HEAD_SIZE = 576
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def allocate_kv_cache(
    num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, dtype: torch.dtype
) -> Tensor:
    """An uninitialised cache [num_blocks, num_kv_heads, block_size, 2 * head_size].

    The layout inside a block depends on the active ISA, so fill it with `write_kv_cache` only.
    """
    for name, value, valid, expected in (
        ("num_blocks", num_blocks, num_blocks >= 0, "at least 0"),
        (
            "block_size",
            block_size,
            block_size > 0 and block_size % BLOCK_MULTIPLE == 0,
            "a positive multiple of 16",
        ),
        ("num_kv_heads", num_kv_heads, num_kv_heads > 0, "at least 1"),
        ("head_size", head_size, 1 <= head_size <= MAX_HEAD_SIZE, "from 1 to 576"),
        (
            "dtype",
            dtype,
            dtype in FLOAT_DTYPES + FLOAT8_DTYPES,
            "float32, bfloat16, float16, float8_e4m3fn or float8_e5m2",
        ),
    ):
        if not valid:
            raise ValueError(f"cpu_ops.allocate_kv_cache: {name} is {value}, but must be {expected}")
    shape = (num_blocks, num_kv_heads, block_size, 2 * head_size)
    if torch.compiler.is_compiling() or num_blocks == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return ops._allocate_streamed(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def write_kv_cache(
    key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *, k_scale: float = 1.0, v_scale: float = 1.0
) -> None:
    """Stores `key` and `value` [tokens, kv_heads, head_size] in the cache.

    A token's slot is `block * block_size + offset`. A slot of -1 skips the token.
    A float8 cache holds `key / k_scale` and `value / v_scale`, rounded and saturated.
    """
    op = _providers.for_plain_operands().write_kv_cache_op
    op(key, value, kv_cache, slot_mapping, k_scale, v_scale)


@fake("write_kv_cache", returns_floats=False)
def _(*args: Any, **kwargs: Any) -> None:
    return None


@fake("_rotary_write", returns_floats=False)  # Only our graph passes call it, and never where gradients are wanted.
def _(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return query.new_empty(query.shape)


def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """Attention for a batch that may mix prefill, chunks and decode. A request's queries are its last tokens.

    Args:
        query: [tokens, heads, head_size]. Tokens past the last request are padding, and give zeros.
        kv_cache: Holds all keys and values of the requests, including those of the query tokens.
        block_table: [requests, blocks], the cache blocks of each request in order.
        query_start_loc: [requests + 1], where each request's queries start, and where the last ones end.
        seq_lens: [requests], the tokens that each request has in the cache.
        scale: Multiplies the dot products. By default `head_size ** -0.5`.
        causal: A query sees no later token.
        sliding_window: A query sees `sliding_window - 1` tokens back, and as many ahead if not causal.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: [heads]. Adds `slope * (key position - query position)`, after the cap.
        sinks: [heads]. Each is the score of an extra token that joins the softmax, and whose value is zero.
        k_scale: What the keys of a float8 cache were divided by.
        v_scale: What its values were divided by.
    """
    batch = (block_table, query_start_loc, seq_lens)
    op = _providers.for_plain_operands().paged_attention_op
    return op(query, kv_cache, *batch, scale, causal, sliding_window, softcap, alibi_slopes, sinks, k_scale, v_scale)


@fake("paged_attention")
def _(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return query.new_empty(query.shape)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, with no dropout. A mask and `is_causal` combine."""
    return ops.attention.default(query, key, value, attn_mask, is_causal, scale, enable_gqa)


@fake("attention")
def _(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # With GQA the result has the heads of the query, so those of the key take no part in broadcasting.
    key_batch = (*key.shape[:-3], 1) if enable_gqa and key.dim() > 2 else key.shape[:-2]
    return query.new_empty((*torch.broadcast_shapes(query.shape[:-2], key_batch), *query.shape[-2:]))


@define(
    "_note_read_rows",
    "(Tensor query_start_loc, SymInt tokens, Tensor read_rows, Tensor read_starts) -> Tensor",
    lambda query_start_loc, *notes: torch.empty_like(query_start_loc),
)
def _(query_start_loc: Tensor, *notes: object) -> Tensor:
    return query_start_loc.clone()


def note_read_rows(query_start_loc: Tensor, tokens: int, read_rows: Tensor, read_starts: Tensor) -> Tensor:
    """Returns `query_start_loc`, with a note for our Inductor pass: only some rows of the graph's outputs will be read.

    Args:
        query_start_loc: Where each request's rows start.
        tokens: How many rows the batch has.
        read_rows: Those that are read, in rising order. They are the last few of each request, or none of it.
        read_starts: Where each request starts in `read_rows`.
    """
    if not torch.compiler.is_compiling():
        return query_start_loc
    return ops._note_read_rows.default(query_start_loc, tokens, read_rows, read_starts)
