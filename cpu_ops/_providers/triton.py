"""Linear layers and paged attention on Triton-CPU.

A packed weight is a dense copy of the plain one. Each row of a KV block holds one token: its key, and then its value.
"""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from cpu_ops._providers.base import Fusion, Provider, check_arguments, op_like, refuse_operands
from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._runtime.library import FLOAT_DTYPES, ops
from cpu_ops._runtime.linear_args import PLAIN, LinearArgs

# The block of the GEMM, and of attention, that one Triton program computes at a time.
_BLOCK_M, _BLOCK_N, _BLOCK_K = 16, 64, 64
_BLOCK_QUERIES, _BLOCK_TOKENS = 16, 64

_NO_WINDOW = 1 << 30  # Longer than any context, and small enough for the kernel's int32 arithmetic.


@functools.cache
def _kernels() -> Any:
    if importlib.util.find_spec("triton") is not None:
        triton = importlib.import_module("triton")
        if triton.knobs.runtime.interpret or "cpu" in triton.backends.backends:
            return importlib.import_module("cpu_ops._providers.triton_kernels")
    raise ValueError(
        "CPU_OPS_PROVIDER is 'triton', but there is no Triton with a CPU back end; "
        "install Triton-CPU, or use one of: auto, native"
    )


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _refuse_float8(kv_cache: Tensor) -> None:
    if kv_cache.itemsize == 1:
        raise ValueError(f"cpu_ops: kv_cache is {kv_cache.dtype}, but the Triton provider has no float8 cache")


@op_like("_linear", "_triton_linear")
def _linear(*arguments: Any) -> Tensor:
    call: LinearArgs[Tensor] = LinearArgs(*arguments)
    refuse_operands(Triton.name, call, "up", "up_bias", "norm", "late_scale", "late_eps")
    call.out_features = PLAIN
    out = check_arguments(ops._linear.default, *call.positional())
    if out.numel() == 0:
        return out
    # The kernel writes float32 and torch rounds it, because Triton's interpreter does not round to nearest even.
    sums = torch.empty_like(out, dtype=torch.float32)
    m, n, k = out.shape[:-1].numel(), out.shape[-1], call.x.shape[-1]
    _kernels().linear[-(-m // _BLOCK_M), -(-n // _BLOCK_N)](
        *(sums, call.x.contiguous(), call.weight, _dense(call.bias), _dense(call.residual), call.out_scale),
        *(m, n, k, *call.weight.stride()),
        *(call.activation, call.gated, _BLOCK_M, _BLOCK_N, _BLOCK_K),
    )
    return sums.to(out.dtype)


@op_like("write_kv_cache", "_triton_write_kv_cache")
def _write_kv_cache(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *scales: float) -> None:
    _refuse_float8(kv_cache)
    check_arguments(ops.write_kv_cache.default, key, value, kv_cache, slot_mapping, *scales)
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
    out = check_arguments(ops.paged_attention.default, query, kv_cache, *batch, *options)
    out = torch.zeros_like(out, dtype=torch.float32)
    _, heads, head_size = query.shape
    longest = int(query_start_loc.diff().max()) if len(seq_lens) else 0
    if longest > 0 and heads > 0:
        _kernels().paged_attention[len(seq_lens), heads, -(-longest // _BLOCK_QUERIES)](
            *(out, query.contiguous(), kv_cache, *map(_dense, (*batch, alibi_slopes, sinks))),
            *(head_size**-0.5 if scale is None else scale, softcap, min(sliding_window or _NO_WINDOW, _NO_WINDOW)),
            *(heads, heads // kv_cache.shape[1], *kv_cache.stride()[:2], kv_cache.shape[2], block_table.shape[1]),
            *(causal, head_size, max(16, 1 << (head_size - 1).bit_length()), _BLOCK_QUERIES, _BLOCK_TOKENS),
        )
    return out.to(query.dtype)


class Triton(Provider):
    name = "triton"
    linear_op = ops._triton_linear.default
    missing_fusions = frozenset({Fusion.GATE, Fusion.NORM, Fusion.LATE_SCALE})

    takes_plain_operands = True
    write_kv_cache_op = ops._triton_write_kv_cache.default
    paged_attention_op = ops._triton_paged_attention.default

    def plain_linear(self, x: Tensor, weight: Tensor, *epilogue: Any) -> Tensor:
        return self.linear_op(x, weight, PLAIN, *epilogue)

    def load(self) -> tuple[torch.dtype, ...]:
        _kernels()
        return FLOAT_DTYPES

    def pack(self, weight: Tensor, *, compress: bool, for_linear_only: bool) -> Tensor:
        with serial_after_fork():
            return weight.clone(memory_format=torch.contiguous_format)

    def rows(self, data: Tensor, indices: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return torch.embedding(data, indices)
