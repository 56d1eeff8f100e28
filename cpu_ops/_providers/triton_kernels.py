"""The Triton kernels. Weights and the KV cache are read in their own dtype; all other floats are float32.

Triton-CPU unrolls every operation on a block into vector instructions, and that shapes the kernels in three ways:

- Blocks are about as large as the registers. A block of a GPU's size takes most of a minute to compile.
- Inner loops have no mask that varies, since most CPUs do a masked load of 16-bit values one element at a time. A row
  past the end is clamped to the last row instead, and its result is dropped.
- Products are summed along the axis that is contiguous in memory. `tl.dot` would need one operand transposed.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but the values of the arguments that are not `constexpr` never cause another compilation.

    Triton would compile again whenever a size, or an address, is or stops being 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """`activation` is an index into ACTIVATIONS."""
    if activation == 1:
        x = tl.where(x < 0, 0.0, x)
    elif activation == 2:
        x = x * tl.sigmoid(x)
    elif activation == 3:
        x = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    elif activation == 4:
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _gemm_block(x_rows: tl.tensor, weight_rows: tl.tensor, size_k: tl.tensor, block_k: tl.constexpr) -> tl.tensor:
    """Takes the addresses of some rows of x and of the weight, and returns the dot product of each pair."""
    lane = tl.arange(0, block_k)[None, :]
    sums = tl.zeros((x_rows.shape[0], weight_rows.shape[0], block_k), tl.float32)
    whole = size_k // block_k * block_k
    for k in range(0, whole, block_k):
        a = tl.load(x_rows[:, None] + k + lane)
        b = tl.load(weight_rows[:, None] + k + lane).to(tl.float32)
        sums += a[:, None, :] * b[None, :, :]
    y = tl.sum(sums, 2)
    for k in range(whole, size_k):
        y += tl.load(x_rows + k)[:, None] * tl.load(weight_rows + k).to(tl.float32)[None, :]
    return y


@_kernel
def linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out_scale: tl.tensor,
    size_m: tl.tensor,
    size_n: tl.tensor,
    size_k: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    panel: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Each program computes block_m rows of `panel` columns of the output, block_n columns at a time."""
    rows = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m)
    m = tl.minimum(rows, size_m - 1)
    first = tl.program_id(1).to(tl.int64) * panel
    for start in range(first, tl.minimum(first + panel, size_n), block_n):
        columns = start + tl.arange(0, block_n)
        n = tl.minimum(columns, size_n - 1)
        y = tl.full((block_m, block_n), out_scale, tl.float32)
        for half in tl.static_range(2 if gated else 1):
            sums = _gemm_block(x + m * size_k, weight + (n + half * size_n) * size_k, size_k, block_k)
            if bias is not None:
                sums += tl.load(bias + n + half * size_n)[None, :]
            y *= _activate(sums, activation if half == 0 else 0)
        at, live = rows[:, None] * size_n + columns[None, :], (rows[:, None] < size_m) & (columns[None, :] < size_n)
        if residual is not None:
            y += tl.load(residual + at, live, 0.0)
        tl.store(out + at, y, live)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 2 * sigmoid(2x) - 1 loses its precision to cancellation, so the Taylor series is used there.
    series = x + x * x * x * (-1 / 3 + x * x * (2 / 15 + x * x * (-17 / 315 + x * x * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _load_heads(addresses: tl.tensor, head_size: tl.constexpr, padded_size: tl.constexpr) -> tl.tensor:
    """Loads the head at each address as one row, padded with zeros."""
    lane = tl.arange(0, padded_size)[None, :]
    return tl.load(addresses[:, None] + lane, lane < head_size, 0.0).to(tl.float32)


@_kernel
def paged_attention(
    out: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    gqa_ratio: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    table_width: tl.tensor,
    causal: tl.constexpr,
    block_size: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """Each program computes block_rows rows of one request and KV head. A row is one head of one query."""
    first, request, kv_head = tl.program_id(0) * block_rows, tl.program_id(1), tl.program_id(2)
    start = tl.load(query_start_loc + request).to(tl.int32)
    queries = tl.load(query_start_loc + request + 1).to(tl.int32) - start
    if first >= queries * gqa_ratio:
        return
    length = tl.load(seq_lens + request).to(tl.int32)
    rows = first + tl.arange(0, block_rows)
    row = tl.minimum(rows, queries * gqa_ratio - 1)
    head = kv_head * gqa_ratio + row % gqa_ratio
    position = length - queries + row // gqa_ratio
    at = ((start + row // gqa_ratio).to(tl.int64) * heads + head) * head_size
    q = _load_heads(query + at, head_size, padded_size)

    # The state of the online softmax: the largest score, the sum of the weights, and the weighted sum of the values.
    running_max = tl.full((block_rows,), -3e38, tl.float32)
    total = tl.zeros((block_rows,), tl.float32)
    sums = tl.zeros((block_rows, padded_size), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head)
        running_max = tl.maximum(running_max, sink)
        total += tl.exp(sink - running_max)

    ahead = 1 if causal else window
    end = tl.minimum(length, tl.max(position) + ahead)
    blocks, head_cache = block_table + request.to(tl.int64) * table_width, cache + kv_head.to(tl.int64) * head_stride
    for begin in range(tl.maximum(0, tl.min(position) - window + 1), end, block_tokens):
        tokens = begin + tl.arange(0, block_tokens)
        token = tl.minimum(tokens, end - 1)
        block = tl.load(blocks + token // block_size).to(tl.int64)
        slots = head_cache + block * block_stride + token % block_size * 2 * head_size
        keys = _load_heads(slots, head_size, padded_size)
        scores = tl.sum(q[:, None, :] * keys[None, :, :], 2) * scale
        if softcap is not None:
            scores = softcap * _tanh(scores / softcap)
        distance = tokens[None, :] - position[:, None]
        if slopes is not None:
            scores += tl.load(slopes + head)[:, None] * distance.to(tl.float32)
        scores = tl.where((tokens[None, :] < end) & (distance < ahead) & (distance > -window), scores, -float("inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        values = _load_heads(slots + head_size, head_size, padded_size)
        sums = tl.dot(weights, values, sums * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        running_max = new_max
    lane = tl.arange(0, padded_size)[None, :]
    live = (rows == row)[:, None] & (lane < head_size)
    tl.store(out + at[:, None] + lane, sums / tl.where(total > 0, total, 1.0)[:, None], live)
