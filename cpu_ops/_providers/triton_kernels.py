"""The Triton kernels. Operands are widened to float32 before each dot, and results are a in float32."""

import triton
import triton.language as tl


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
def _gemm_block(
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    live_rows: tl.tensor,
    live_columns: tl.tensor,
    size_k: tl.tensor,
    stride_k: tl.tensor,
    block_k: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((x_rows.shape[0], weight_rows.shape[1]), tl.float32)
    for start in range(0, size_k, block_k):
        k = start + tl.arange(0, block_k).to(tl.int64)
        a = tl.load(x_rows + k[None, :], live_rows & (k[None, :] < size_k), 0.0)
        b = tl.load(weight_rows + k[:, None] * stride_k, live_columns & (k[:, None] < size_k), 0.0)
        sums += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    return sums


@triton.jit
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
    stride_n: tl.tensor,
    stride_k: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Each program computes one block_m x block_n block of the output."""
    m = (tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m))[:, None]
    n = (tl.program_id(1).to(tl.int64) * block_n + tl.arange(0, block_n))[None, :]
    y = tl.full((block_m, block_n), out_scale, tl.float32)
    for half in tl.static_range(2 if gated else 1):
        column = n + half * size_n
        sums = _gemm_block(
            x + m * size_k, weight + column * stride_n, m < size_m, n < size_n, size_k, stride_k, block_k
        )
        if bias is not None:
            sums += tl.load(bias + column, n < size_n, 0.0).to(tl.float32)
        y *= _activate(sums, activation if half == 0 else 0)
    live = (m < size_m) & (n < size_n)
    if residual is not None:
        y += tl.load(residual + m * size_n + n, live, 0.0).to(tl.float32)
    tl.store(out + m * size_n + n, y, live)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 2 * sigmoid(2x) - 1 loses its precision to cancellation, so the Taylor series is used there.
    series = x + x * x * x * (-1 / 3 + x * x * (2 / 15 + x * x * (-17 / 315 + x * x * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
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
    block_size: tl.tensor,
    table_width: tl.tensor,
    causal: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    block_queries: tl.constexpr,
    block_tokens: tl.constexpr,
) -> None:
    """Each program computes one head for block_queries queries of one request."""
    request, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * block_queries
    start = tl.load(query_start_loc + request).to(tl.int64)
    queries = tl.load(query_start_loc + request + 1) - start
    if first >= queries:
        return
    length = tl.load(seq_lens + request).to(tl.int64)
    row = (first + tl.arange(0, block_queries))[:, None]
    position = length - queries + row
    lane = tl.arange(0, padded_size)[None, :]
    at, live = ((start + row) * heads + head) * head_size + lane, (row < queries) & (lane < head_size)
    q = tl.load(query + at, live, 0.0).to(tl.float32)

    # The state of the online softmax: the largest score, the sum of the weights, and the weighted sum of the values.
    running_max = tl.full((block_queries, 1), -3e38, tl.float32)
    total = tl.zeros((block_queries, 1), tl.float32)
    sums = tl.zeros((block_queries, padded_size), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        running_max = tl.maximum(running_max, sink)
        total += tl.exp(sink - running_max)

    ahead = 1 if causal else window
    end = tl.minimum(length, length - queries + first + block_queries - 1 + ahead)
    for begin in range(tl.maximum(0, length - queries + first - window + 1), end, block_tokens):
        token = begin + tl.arange(0, block_tokens).to(tl.int64)
        block = tl.load(block_table + request * table_width + token // block_size, token < end, 0).to(tl.int64)
        slot = block * block_stride + head.to(tl.int64) // gqa_ratio * head_stride + token % block_size * 2 * head_size
        keys, filled = cache + slot[:, None] + lane, (token < end)[:, None] & (lane < head_size)
        scores = tl.dot(q, tl.trans(tl.load(keys, filled, 0.0).to(tl.float32)), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * _tanh(scores / softcap)
        distance = token[None, :] - position
        if slopes is not None:
            scores += tl.load(slopes + head).to(tl.float32) * distance.to(tl.float32)
        scores = tl.where((token[None, :] < end) & (distance < ahead) & (distance > -window), scores, -float("inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
        values = tl.load(keys + head_size, filled, 0.0).to(tl.float32)
        sums = sums * rescale + tl.dot(weights, values, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1, keep_dims=True)
        running_max = new_max
    tl.store(out + at, sums / tl.where(total > 0, total, 1.0), live)
