"""Linear layers and paged attention on Triton-CPU.

A packed weight is a plain dense copy. A row of a cache block is one token: its key, and then its value.
"""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from cpu_ops._providers.shared import check, op_like, refuse_fusions
from cpu_ops._runtime.library import ops
from cpu_ops._weights.packed_weight import PLAIN


def _load_kernels() -> Any:
    if importlib.util.find_spec("triton") is not None:
        triton = importlib.import_module("triton")
        if triton.knobs.runtime.interpret or "cpu" in triton.backends.backends:
            return importlib.import_module("cpu_ops._providers.triton_kernels")
    raise ValueError(
        "CPU_OPS_PROVIDER is 'triton', but there is no Triton with a CPU back end; "
        "install Triton-CPU, or use one of: auto, native"
    )


_kernels = _load_kernels()

_ROWS, _COLUMNS, _DEPTH = 16, 64, 64
_QUERIES, _TOKENS = 16, 64


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _refuse_float8(kv_cache: Tensor) -> None:
    if kv_cache.itemsize == 1:
        raise ValueError(f"cpu_ops: kv_cache is {kv_cache.dtype}, but the Triton provider has no float8 cache")


@op_like("_linear", "_triton_linear")
def _linear(
    x: Tensor,
    weight: Tensor,
    columns: int,
    bias: Tensor | None = None,
    activation: int = 0,
    gated: bool = False,
    out_scale: float = 1.0,
    residual: Tensor | None = None,
    *others: object,
) -> Tensor:
    refuse_fusions("triton", *others)
    out = check(ops._linear.default, x, weight, PLAIN, bias, activation, gated, out_scale, residual)
    if out.numel() == 0:
        return out
    # Kernels leave float32, and torch rounds it: Triton's interpreter does not round to nearest even.
    sums = torch.empty_like(out, dtype=torch.float32)
    rows, width = out.shape[:-1].numel(), out.shape[-1]
    _kernels.linear[-(-rows // _ROWS), -(-width // _COLUMNS)](
        *(sums, x.contiguous(), weight, _dense(bias), _dense(residual), out_scale),
        *(rows, width, x.shape[-1], *weight.stride()),
        *(activation, gated, _ROWS, _COLUMNS, _DEPTH),
    )
    return sums.to(out.dtype)


@op_like("write_kv_cache", "_triton_write_kv_cache")
def _write_kv_cache(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *scales: float) -> None:
    _refuse_float8(kv_cache)
    check(ops.write_kv_cache.default, key, value, kv_cache, slot_mapping, *scales)
    kept = slot_mapping >= 0
    slots, block_size = slot_mapping[kept], kv_cache.shape[2]
    kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key[kept], value[kept]], -1)


@op_like("paged_attention", "_triton_paged_attention")
def _paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    *scales: float,
) -> Tensor:
    _refuse_float8(kv_cache)
    batch = (block_table, query_start_loc, seq_lens)
    options = (scale, causal, sliding_window, softcap, alibi_slopes, sinks, *scales)
    out = torch.zeros_like(check(ops.paged_attention.default, query, kv_cache, *batch, *options), dtype=torch.float32)
    _, heads, head_size = query.shape
    longest = int(query_start_loc.diff().max()) if len(seq_lens) else 0
    if longest > 0 and heads > 0:
        _kernels.paged_attention[len(seq_lens), heads, -(-longest // _QUERIES)](
            *(out, query.contiguous(), kv_cache, *map(_dense, (*batch, alibi_slopes, sinks))),
            *(head_size**-0.5 if scale is None else scale, softcap, min(sliding_window or 1 << 30, 1 << 30)),
            *(heads, heads // kv_cache.shape[1], *kv_cache.stride()[:2], kv_cache.shape[2], block_table.shape[1]),
            *(causal, head_size, max(16, 1 << (head_size - 1).bit_length()), _QUERIES, _TOKENS),
        )
    return out.to(query.dtype)
