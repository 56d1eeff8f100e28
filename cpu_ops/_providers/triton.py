"""Linear layers and paged attention on Triton-CPU.

A packed weight is a dense copy of the plain one. Each row of a KV block holds one token: its key, and then its value.
"""

import functools
import importlib.util
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpu_ops._providers.base import Fusion, Provider, check_arguments, op_like, refuse_operands
from cpu_ops._runtime.forks import serial_after_fork
from cpu_ops._runtime.library import FLOAT_DTYPES, ops
from cpu_ops._runtime.linear_args import PLAIN, LinearArgs
from cpu_ops._runtime.settings import SettingError


class _Blocks(NamedTuple):
    """How much a kernel computes at a time. Every size is a power of two."""

    panel: int  # The columns of one GEMM program. Their weights stay in the L2 cache while the rows go by.
    gemm: tuple[int, int, int]  # M, N and K.
    gemv: tuple[int, int, int]  # The same, for a single row.
    attention: tuple[int, int]  # Rows and tokens.


# 8 accumulators of 8 floats, with their operands, fit in 16 registers of 256 bits or 32 of 128.
_COMPILED = _Blocks(panel=32, gemm=(4, 2, 8), gemv=(1, 8, 8), attention=(4, 8))
# The interpreter's time goes by the number of operations, whatever their size.
_INTERPRETED = _Blocks(panel=64, gemm=(32, 32, 32), gemv=(1, 32, 32), attention=(32, 64))

_NO_WINDOW = 1 << 30  # Longer than any context, and small enough for the kernel's int32 arithmetic.


def _blocks_for_installed_triton() -> _Blocks:
    """Raises ValueError unless Triton would run a kernel on the CPU."""
    triton = importlib.import_module("triton") if importlib.util.find_spec("triton") else None
    if triton and triton.knobs.runtime.interpret:
        return _INTERPRETED
    if not triton or "cpu" not in triton.backends.backends:
        raise SettingError(
            "CPU_OPS_PROVIDER is 'triton', but there is no Triton with a CPU back end; "
            "install Triton-CPU, or use one of: auto, native"
        )
    # Triton-CPU has the GPU back ends too, and prefers a GPU if it finds one.
    if (backend := triton.runtime.driver.active.get_current_target().backend) != "cpu":
        raise SettingError(
            f"CPU_OPS_PROVIDER is 'triton', but Triton has chosen its back end {backend!r}; "
            "set TRITON_DEFAULT_BACKEND=cpu"
        )
    return _COMPILED


@functools.cache
def _load() -> tuple[Any, _Blocks]:
    """Returns the module of kernels, and the blocks to call them with."""
    blocks = _blocks_for_installed_triton()
    return importlib.import_module("cpu_ops._providers.triton_kernels"), blocks


def _float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous().float()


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
    kernels, blocks = _load()
    m, n, k = out.shape[:-1].numel(), out.shape[-1], call.x.shape[-1]
    block = blocks.gemv if m == 1 else blocks.gemm
    # The kernel writes float32 and torch rounds it, because Triton's interpreter does not round to nearest even.
    sums = torch.empty_like(out, dtype=torch.float32)
    with serial_after_fork():
        kernels.linear[-(-m // block[0]), -(-n // blocks.panel)](
            *(sums, _float32(call.x), call.weight.contiguous(), _float32(call.bias), _float32(call.residual)),
            *(call.out_scale, m, n, k, call.activation, call.gated, blocks.panel, *block),
        )
        return sums.to(out.dtype)


@op_like("write_kv_cache", "_triton_write_kv_cache")
def _write_kv_cache(key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *scales: float) -> None:
    _refuse_float8(kv_cache)
    check_arguments(ops.write_kv_cache.default, key, value, kv_cache, slot_mapping, *scales)
    with serial_after_fork():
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
    kernels, blocks = _load()
    (_, heads, head_size), (_, kv_heads, block_size, _) = query.shape, kv_cache.shape
    longest = int(query_start_loc.diff().max()) if len(seq_lens) else 0
    with serial_after_fork():
        out = torch.zeros_like(out, dtype=torch.float32)
        if longest > 0 and heads > 0:
            gqa_ratio, window = heads // kv_heads, min(sliding_window or _NO_WINDOW, _NO_WINDOW)
            # Each thread gets an equal run of the grid. KV heads vary slowest, since all have the same work.
            kernels.paged_attention[-(-longest * gqa_ratio // blocks.attention[0]), len(seq_lens), kv_heads](
                *(out, _float32(query), kv_cache, *(x.contiguous() for x in batch)),
                *(_float32(alibi_slopes), _float32(sinks), head_size**-0.5 if scale is None else scale, softcap),
                *(window, heads, gqa_ratio, *kv_cache.stride()[:2], block_table.shape[1]),
                *(causal, block_size, head_size, max(16, 1 << (head_size - 1).bit_length()), *blocks.attention),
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
        _load()
        return FLOAT_DTYPES

    def pack(self, weight: Tensor, *, compress: bool, for_linear_only: bool) -> Tensor:
        with serial_after_fork():
            return weight.clone(memory_format=torch.contiguous_format)

    def rows(self, data: Tensor, indices: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return torch.embedding(data, indices)
