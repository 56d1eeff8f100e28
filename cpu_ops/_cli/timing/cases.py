"""The calls that `cpu-ops bench` times.

Each case cycles through many copies of its weights or KV cache, so that they come from memory, as they do in a real
model. That takes a lot of memory, so cases are made one at a time.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli.output import dtype_name
from cpu_ops._cli.timing import stock_vllm
from cpu_ops._cli.timing.measure import Case
from cpu_ops._cli.timing.roofline import cycling, pool_bytes
from cpu_ops._ops.moe import Experts, moe, pack_experts, route
from cpu_ops._ops.pack import pack_blocks
from cpu_ops._runtime.library import ops
from cpu_ops._testing.samples import FORMATS, PagedBatch, gguf_blocks, quantized_weight
from cpu_ops._vllm_plugin.platform.activation import this_host
from cpu_ops._weights import recipes
from cpu_ops._weights.packed_weight import pack

ROWS = (1, 2, 4, 8, 16, 64, 512)

# Weight shapes [N, K]. As in vLLM, Q, K and V are one weight, and so are gate and up.
LAYERS = {
    "granite-3.3-2b qkv": (3072, 2048),
    "granite-3.3-2b out": (2048, 2048),
    "granite-3.3-2b gate+up": (16384, 2048),
    "granite-3.3-2b down": (2048, 8192),
    "SmolLM2-360M qkv": (1600, 960),
    "SmolLM2-360M out": (960, 960),
    "SmolLM2-360M gate+up": (5120, 960),
    "SmolLM2-360M down": (960, 2560),
    "Qwen3-0.6B qkv": (4096, 1024),
    "Gemma-3-1B gate+up": (13824, 1152),
    "Llama-3.1-8B qkv": (6144, 4096),
    "GPT-2 head": (50257, 768),
}


class MoeShape(NamedTuple):
    experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    four_bits: str  # The GGUF type in which it is usually run.


MOE_LAYERS = {
    "granite-3.1-1b-a400m": MoeShape(32, 8, 1024, 512, "Q4_K"),
    "Qwen3-30B-A3B": MoeShape(128, 8, 2048, 768, "Q4_K"),
    "Qwen3-Next": MoeShape(512, 10, 2048, 512, "Q4_K"),
    "gpt-oss-20b": MoeShape(32, 4, 2880, 2880, "MXFP4"),
}

_ROUTINGS = 64

KV_HEADS, BLOCK_SIZE = 8, 128


class AttentionShape(NamedTuple):
    head_size: int
    gqa_ratio: int
    requests: int
    queries: int  # In each request.
    context: int


_BATCHES = [(gqa_ratio, 16, 1, 2048) for gqa_ratio in (1, 2, 4, 8)] + [(4, 1, 1, 16384), (4, 1, 2048, 2048)]
ATTENTION = [AttentionShape(head_size, *batch) for batch in _BATCHES for head_size in (64, 128)]


def _copies(nbytes: int) -> range:
    """Counts enough copies of `nbytes` to overflow the caches."""
    return range(max(2, -(-pool_bytes() // nbytes)))


def linear_cases(dtype: torch.dtype, layers: Sequence[str], rows: Sequence[int]) -> Iterator[Case]:
    for label in layers:
        n, k = LAYERS[label]
        weight = torch.randn(n, k, dtype=dtype)
        transposed = weight.T.contiguous().T
        pools: dict[str, list[Any]] = {
            "packed": [pack(weight, provider="native", compress=False) for _ in _copies(weight.nbytes)],
            "plain": [weight.clone() for _ in _copies(weight.nbytes)],
            "transposed": [transposed.clone() for _ in _copies(weight.nbytes)],
        }
        if dtype == torch.bfloat16:
            compressed = pack(weight, compress=True)
            pools["compressed"] = [_copy(compressed) for _ in _copies(compressed.nbytes)]
        if _providers.zentorch_can_take(dtype):
            pools["zentorch"] = [
                pack(weight, provider="zentorch", for_linear_only=True) for _ in _copies(weight.nbytes)
            ]
        for m in rows:
            x = torch.randn(m, k, dtype=dtype)
            yield Case(
                table=f"Linear, {dtype_name(dtype)}",
                label=label,
                dtype=dtype,
                rows=m,
                flops=2 * m * n * k,
                bytes=weight.nbytes + m * (n + k) * dtype.itemsize,
                ours={name: cycling(partial(cpu_ops.linear, x), pool) for name, pool in pools.items()},
                peers={"PyTorch": cycling(partial(F.linear, x), pools["plain"])},
            )


def _quantized(name: str, n: int, k: int) -> cpu_ops.PackedWeight:
    if name in recipes.TYPES:
        return cpu_ops.pack_weight(torch.randn(n, k), quantize=name)
    if name in FORMATS:
        return cpu_ops.pack_quantized(**quantized_weight(n, k, **FORMATS[name]))
    type_name, activations = name.split()
    return pack_blocks(gguf_blocks(n, k, type_name), type_name, int8_activations=activations == "A8", in_features=k)


def quantized_cases(dtype: torch.dtype, layers: Sequence[str], rows: Sequence[int]) -> Iterator[Case]:
    """Each format gets a table of its own, in which the peer is our kernel for packed float weights."""
    for name in (*recipes.TYPES, *FORMATS, "Q4_K A8", "Q6_K A8", "Q8_0 A8", "Q4_0 A16"):
        for label in layers:
            n, k = LAYERS[label]
            first, plain = _quantized(name, n, k), torch.randn(n, k, dtype=dtype)
            pool = [_copy(first) for _ in _copies(first.nbytes)]
            floats = [pack(plain, provider="native", compress=False) for _ in _copies(plain.nbytes)]
            for m in rows:
                run = partial(cpu_ops.linear, torch.randn(m, k, dtype=dtype))
                yield Case(
                    table=f"Linear, {name}, {dtype_name(dtype)}",
                    label=label,
                    dtype=dtype,
                    rows=m,
                    flops=2 * m * n * k,
                    bytes=first.nbytes + m * (n + k) * dtype.itemsize,
                    ours={name: cycling(run, pool)},
                    peers={dtype_name(dtype): cycling(run, floats)},
                )


def _experts(shape: MoeShape, dtype: torch.dtype, is_quantized: bool) -> list[Experts]:
    """The two projections. All experts have the same values, each in memory of its own."""
    projections = []
    for n, k in ((2 * shape.intermediate_size, shape.hidden_size), (shape.hidden_size, shape.intermediate_size)):
        one = gguf_blocks(n, k, shape.four_bits) if is_quantized else (torch.randn(n, k) * k**-0.5).to(dtype)
        packer = partial(pack_blocks, type_name=shape.four_bits, int8_activations=True) if is_quantized else None
        projections.append(pack_experts(one.expand(shape.experts, -1, -1), packer=packer))
    return projections


def moe_cases(dtype: torch.dtype, rows: Sequence[int]) -> Iterator[Case]:
    """Each call has another routing. The roofline counts the packed bytes of the experts that get a token."""
    for is_quantized, (label, shape) in itertools.product((False, True), MOE_LAYERS.items()):
        first = _experts(shape, dtype, is_quantized)
        nbytes = sum(x.weight.nbytes for x in first)
        pool = [first, *([x._replace(weight=_copy(x.weight)) for x in first] for _ in range(pool_bytes() // nbytes))]
        stock = []
        if this_host().has_stock_cpu_build and not is_quantized:
            gate_up, down = (x.weight.unpack().unflatten(0, (shape.experts, -1)) for x in first)
            stock = stock_vllm.moe_layers(gate_up, down, range(len(pool)))
        for m in rows:
            x = torch.randn(m, shape.hidden_size, dtype=dtype)
            routings = [route(torch.randn(m, shape.experts), shape.top_k) for _ in range(_ROUTINGS)]
            used = statistics.mean(len(ids.unique()) for ids, _ in routings)
            calls = [partial(moe, x, *routing, up, down, "silu") for routing in routings for up, down in pool]
            stock_calls = [partial(layer, x, *routing) for routing in routings for layer in stock]
            yield Case(
                table=f"Experts, {'4 bits, ' * is_quantized}{dtype_name(dtype)}",
                label=label,
                dtype=dtype,
                rows=m,
                flops=6 * m * shape.top_k * shape.hidden_size * shape.intermediate_size,
                bytes=int(nbytes * used / shape.experts) + 2 * x.nbytes,
                ours={"packed": _in_turn(calls)},
                peers={"stock vLLM": _in_turn(stock_calls)} if stock else {},
            )


def _in_turn(functions: list[Any]) -> Callable[[], object]:
    return cycling(lambda function: function(), functions)


def _copy(weight: cpu_ops.PackedWeight) -> cpu_ops.PackedWeight:
    """Copies the packed bytes to huge pages, which is faster than packing the weight again."""
    return weight._with_data(ops._allocate_streamed(weight.nbytes).copy_(weight._data))


def attention_case(
    dtype: torch.dtype, head_size: int, gqa_ratio: int, requests: int, queries: int, context: int
) -> Case:
    heads = gqa_ratio * KV_HEADS
    batch = PagedBatch([(queries, context)] * requests, heads, KV_HEADS, head_size, dtype, BLOCK_SIZE)
    query, key, value = (torch.stack(x).transpose(1, 2).contiguous() for x in (batch.queries, batch.keys, batch.values))
    copies = _copies(batch.cache.nbytes)
    cache_shape = (len(batch.cache), BLOCK_SIZE, KV_HEADS, head_size)
    caches = [cpu_ops.allocate_kv_cache(*cache_shape, dtype).copy_(batch.cache) for _ in copies]
    metadata = (batch.block_table, batch.query_start_loc, batch.seq_lens)
    dense = [(query, key.clone(), value.clone()) for _ in copies]
    options: dict[str, Any] = {"is_causal": queries > 1, "enable_gqa": True}
    peers = {"PyTorch": cycling(lambda qkv: F.scaled_dot_product_attention(*qkv, **options), dense)}
    if this_host().has_stock_cpu_build:
        peers["stock vLLM"] = stock_vllm.attention(batch, copies)
    kind = "prefill" if queries > 1 else "decode"
    pairs = queries * context - queries * (queries - 1) // 2  # The query-key pairs that the causal mask leaves.
    return Case(
        table=f"Attention, {dtype_name(dtype)}",
        label=f"{kind} {requests} x {context}, heads {heads}/{KV_HEADS}, size {head_size}",
        dtype=dtype,
        flops=4 * requests * pairs * heads * head_size,
        bytes=2 * (key.nbytes + query.nbytes),
        ours={
            "paged": cycling(lambda cache: cpu_ops.paged_attention(batch.query, cache, *metadata), caches),
            "dense": cycling(lambda qkv: cpu_ops.attention(*qkv, **options), dense),
        },
        peers=peers,
    )
