"""What is measured. Cases are made one at a time, since each holds several times the cache in memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli.timing import stock_vllm
from cpu_ops._cli.timing.measure import Case, cycling, pool_bytes
from cpu_ops._ops.moe import moe, pack_experts
from cpu_ops._runtime.library import ops
from cpu_ops._testing.samples import FORMATS, PagedBatch, quantized_weight
from cpu_ops._vllm_plugin.activation import this_host
from cpu_ops._weights.packed_weight import pack

ROWS = (1, 2, 4, 8, 16, 64, 512)

# [N, K], with Q, K and V merged, and gate and up, as vLLM has them.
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

# Of granite-3.1-1b-a400m: experts, how many a token chooses, and their outer and inner widths.
MIXTURE = (32, 8, 1024, 512)

KV_HEADS, BLOCK_SIZE = 8, 128

# (head size, heads for each KV head, requests, queries of each, context of each)
_BATCHES = [(group, 16, 1, 2048) for group in (1, 2, 4, 8)] + [(4, 1, 1, 16384), (4, 1, 2048, 2048)]
ATTENTION = [(size, *batch) for batch in _BATCHES for size in (64, 128)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _copies(nbytes: int) -> range:
    return range(max(2, -(-pool_bytes() // nbytes)))


def linear_cases(dtype: torch.dtype, layers: Sequence[str], rows: Sequence[int]) -> Iterator[Case]:
    for label in layers:
        columns, depth = LAYERS[label]
        weight = torch.randn(columns, depth, dtype=dtype)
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
        for count in rows:
            x = torch.randn(count, depth, dtype=dtype)
            yield Case(
                table=f"Linear, {dtype_name(dtype)}",
                label=label,
                dtype=dtype,
                rows=count,
                flops=2 * count * columns * depth,
                bytes=weight.nbytes + count * (columns + depth) * dtype.itemsize,
                ours={name: cycling(partial(cpu_ops.linear, x), pool) for name, pool in pools.items()},
                peers={"PyTorch": cycling(partial(F.linear, x), pools["plain"])},
            )


def quantized_cases(dtype: torch.dtype, layers: Sequence[str], rows: Sequence[int]) -> Iterator[Case]:
    """Each format is a table, with our kernel for float weights as its peer."""
    for name, options in FORMATS.items():
        for label in layers:
            columns, depth = LAYERS[label]
            codes, plain = quantized_weight(columns, depth, **options), torch.randn(columns, depth, dtype=dtype)
            first = cpu_ops.pack_quantized(**codes)
            pool = [_copy(first) for _ in _copies(first.nbytes)]
            floats = [pack(plain, provider="native", compress=False) for _ in _copies(plain.nbytes)]
            for count in rows:
                run = partial(cpu_ops.linear, torch.randn(count, depth, dtype=dtype))
                yield Case(
                    table=f"Linear, {name}, {dtype_name(dtype)}",
                    label=label,
                    dtype=dtype,
                    rows=count,
                    flops=2 * count * columns * depth,
                    bytes=first.nbytes + count * (columns + depth) * dtype.itemsize,
                    ours={name: cycling(run, pool)},
                    peers={dtype_name(dtype): cycling(run, floats)},
                )


def moe_cases(dtype: torch.dtype, rows: Sequence[int]) -> Iterator[Case]:
    """The roofline counts each expert that a token has chosen."""
    experts, choices, width, inner = MIXTURE
    gate_up, down = (torch.randn(experts, n, k, dtype=dtype) * k**-0.5 for n, k in ((2 * inner, width), (width, inner)))
    nbytes = gate_up.nbytes + down.nbytes
    copies = _copies(nbytes * choices // experts)
    pool = [(pack_experts(gate_up), pack_experts(down)) for _ in copies]
    stock = stock_vllm.mixtures(gate_up, down, copies) if this_host().has_stock_cpu_build else None
    for count in rows:
        weights, ids = torch.randn(count, experts).softmax(-1).topk(choices)
        batch = (torch.randn(count, width, dtype=dtype), ids.int(), weights)
        yield Case(
            table=f"Experts, {dtype_name(dtype)}",
            label="granite-3.1-1b-a400m",
            dtype=dtype,
            rows=count,
            flops=6 * count * choices * width * inner,
            bytes=nbytes * len(ids.unique()) // experts + 2 * batch[0].nbytes,
            ours={"packed": _in_turn([partial(moe, *batch, *layers, "silu") for layers in pool])},
            peers={"stock vLLM": _in_turn([partial(layer, *batch) for layer in stock])} if stock else {},
        )


def _in_turn(functions: list[Any]) -> Callable[[], object]:
    return cycling(lambda function: function(), functions)


def _copy(weight: cpu_ops.PackedWeight) -> cpu_ops.PackedWeight:
    data = ops._allocate_streamed(weight.nbytes).copy_(weight._data)
    return cpu_ops.PackedWeight(data, weight.shape[0], weight.shape[1], weight.dtype, "native")


def attention_case(dtype: torch.dtype, head_size: int, group: int, requests: int, queries: int, context: int) -> Case:
    heads = group * KV_HEADS
    batch = PagedBatch([(queries, context)] * requests, heads, KV_HEADS, head_size, dtype, BLOCK_SIZE)
    query, key, value = (torch.stack(x).transpose(1, 2).contiguous() for x in (batch.queries, batch.keys, batch.values))
    copies = _copies(batch.cache.nbytes)
    dense = [(query, key.clone(), value.clone()) for _ in copies]
    options: dict[str, Any] = {"is_causal": queries > 1, "enable_gqa": True}
    peers = {"PyTorch": cycling(lambda qkv: F.scaled_dot_product_attention(*qkv, **options), dense)}
    if this_host().has_stock_cpu_build:
        peers["stock vLLM"] = stock_vllm.attention(batch, copies)
    kind = "prefill" if queries > 1 else "decode"
    pairs = queries * context - queries * (queries - 1) // 2
    return Case(
        table=f"Attention, {dtype_name(dtype)}",
        label=f"{kind} {requests} x {context}, heads {heads}/{KV_HEADS}, size {head_size}",
        dtype=dtype,
        flops=4 * requests * pairs * heads * head_size,
        bytes=2 * (key.nbytes + query.nbytes),
        ours={
            "paged": cycling(
                lambda cache: cpu_ops.paged_attention(batch.query, cache, *batch.arguments()[2:]),
                [
                    cpu_ops.allocate_kv_cache(len(batch.cache), BLOCK_SIZE, KV_HEADS, head_size, dtype).copy_(
                        batch.cache
                    )
                    for _ in copies
                ],
            ),
            "dense": cycling(lambda qkv: cpu_ops.attention(*qkv, **options), dense),
        },
        peers=peers,
    )
