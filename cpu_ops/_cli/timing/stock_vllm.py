"""Calls the kernels of vLLM's own CPU build, so that they can be timed beside ours."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from cpu_ops._cli.timing.roofline import cycling
from cpu_ops._testing.samples import PagedBatch


def _backend() -> Any:
    os.environ["CPU_OPS_VLLM"] = "off"  # Our plugin would leave that build's kernels unloaded.
    return importlib.import_module("vllm.v1.attention.backends.cpu_attn")


def attention(batch: PagedBatch, copies: range) -> Callable[[], object]:
    """Returns a call on the next copy of the cache. Scheduling is not timed, since vLLM does it once for all layers."""
    backend = _backend()
    blocks, kv_heads, block_size, _ = batch.cache.shape
    _, heads, head_size = batch.query.shape
    dtype, table = batch.query.dtype, batch.block_table.clamp(min=0)
    isa = backend._get_attn_isa(dtype, block_size, head_size)

    cache = torch.zeros(blocks, kv_heads, 2 * block_size, head_size, dtype=dtype)
    for key, value, slots in zip(batch.keys, batch.values, batch.slots, strict=True):
        backend.ops.cpu_attn_reshape_and_cache(key, value, *cache.chunk(2, dim=2), slots, isa)
    shared = {"seq_lens": batch.seq_lens, "query_start_loc": batch.query_start_loc, "causal": True}
    plan = backend.ops.cpu_attn_get_scheduler_metadata(
        len(table),
        heads,
        kv_heads,
        head_size,
        dtype=dtype,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
        **shared,
    )
    out = torch.empty_like(batch.query)

    def run(halves: tuple[torch.Tensor, ...]) -> None:
        backend.ops.cpu_attention_with_kv_cache(
            batch.query,
            *halves,
            out,
            scale=head_size**-0.5,
            alibi_slopes=None,
            sliding_window=-1,
            block_table=table,
            softcap=0.0,
            scheduler_metadata=plan,
            s_aux=None,
            **shared,
        )

    run(cache.chunk(2, dim=2))
    torch.testing.assert_close(out, batch.run(), atol=0.05, rtol=0.05)  # Guards against timing a different call.
    return cycling(run, [cache.clone().chunk(2, dim=2) for _ in copies])


def moe_layers(gate_up: torch.Tensor, down: torch.Tensor, copies: range) -> list[Callable[..., object]]:
    """Returns a function of x, the expert ids and the routing weights, for each copy of the experts."""
    stock = _backend().ops
    isa = "amx" if torch.cpu._is_amx_tile_supported() and down.dtype == torch.bfloat16 else "vec"

    def layer() -> Callable[..., object]:
        packed = [stock.cpu_prepack_moe_weight(weight, isa) for weight in (gate_up, down)]
        return lambda x, ids, weights: torch.ops._C.cpu_fused_moe(
            torch.empty_like(x), x, *packed, None, None, weights, ids, False, "silu", isa
        )

    return [layer() for _ in copies]
