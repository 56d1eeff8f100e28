"""The Triton kernels. Operands are widened to float32 before each product, and results are left in float32."""

import triton
import triton.language as tl


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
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
def _project(
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    live_rows: tl.tensor,
    live_columns: tl.tensor,
    depth: tl.tensor,
    depth_stride: tl.tensor,
    step: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((x_rows.shape[0], weight_rows.shape[1]), tl.float32)
    for start in range(0, depth, step):
        k = start + tl.arange(0, step).to(tl.int64)
        left = tl.load(x_rows + k[None, :], live_rows & (k[None, :] < depth), 0.0)
        right = tl.load(weight_rows + k[:, None] * depth_stride, live_columns & (k[:, None] < depth), 0.0)
        sums += tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="ieee")
    return sums


@triton.jit
def linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out_scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """A program is one tile of the output."""
    m = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    n = (tl.program_id(1).to(tl.int64) * tile_columns + tl.arange(0, tile_columns))[None, :]
    y = tl.full((tile_rows, tile_columns), out_scale, tl.float32)
    for half in tl.static_range(2 if gated else 1):
        column = n + half * width
        sums = _project(x + m * depth, weight + column * column_stride, m < rows, n < width, depth, depth_stride, step)
        if bias is not None:
            sums += tl.load(bias + column, n < width, 0.0).to(tl.float32)
        y *= _activate(sums, activation if half == 0 else 0)
    live = (m < rows) & (n < width)
    if residual is not None:
        y += tl.load(residual + m * width + n, live, 0.0).to(tl.float32)
    tl.store(out + m * width + n, y, live)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the difference would cancel.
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
    group: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    block_size: tl.tensor,
    table_width: tl.tensor,
    causal: tl.constexpr,
    head_size: tl.constexpr,
    padded_size: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_tokens: tl.constexpr,
) -> None:
    """A program is some queries of one request, in one head."""
    request, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * tile_queries
    start = tl.load(query_start_loc + request).to(tl.int64)
    queries = tl.load(query_start_loc + request + 1) - start
    if first >= queries:
        return
    length = tl.load(seq_lens + request).to(tl.int64)
    row = (first + tl.arange(0, tile_queries))[:, None]
    position = length - queries + row
    lane = tl.arange(0, padded_size)[None, :]
    at, live = ((start + row) * heads + head) * head_size + lane, (row < queries) & (lane < head_size)
    q = tl.load(query + at, live, 0.0).to(tl.float32)

    # The softmax so far: its largest score, the sum of its weights, and the weighted values.
    peak = tl.full((tile_queries, 1), -3e38, tl.float32)
    total = tl.zeros((tile_queries, 1), tl.float32)
    sums = tl.zeros((tile_queries, padded_size), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        peak = tl.maximum(peak, sink)
        total += tl.exp(sink - peak)

    ahead = 1 if causal else window
    end = tl.minimum(length, length - queries + first + tile_queries - 1 + ahead)
    for begin in range(tl.maximum(0, length - queries + first - window + 1), end, tile_tokens):
        token = begin + tl.arange(0, tile_tokens).to(tl.int64)
        block = tl.load(block_table + request * table_width + token // block_size, token < end, 0).to(tl.int64)
        slot = block * block_stride + head.to(tl.int64) // group * head_stride + token % block_size * 2 * head_size
        keys, filled = cache + slot[:, None] + lane, (token < end)[:, None] & (lane < head_size)
        scores = tl.dot(q, tl.trans(tl.load(keys, filled, 0.0).to(tl.float32)), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * _tanh(scores / softcap)
        distance = token[None, :] - position
        if slopes is not None:
            scores += tl.load(slopes + head).to(tl.float32) * distance.to(tl.float32)
        scores = tl.where((token[None, :] < end) & (distance < ahead) & (distance > -window), scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        values = tl.load(keys + head_size, filled, 0.0).to(tl.float32)
        sums = sums * fade + tl.dot(weights, values, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        peak = higher
    tl.store(out + at, sums / tl.where(total > 0, total, 1.0), live)
