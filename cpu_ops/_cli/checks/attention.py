"""Checks of the KV cache, and of paged and dense attention."""

from collections.abc import Iterator
from typing import Any

import torch

import cpu_ops
from cpu_ops._ops.attention import FLOAT8_DTYPES
from cpu_ops._runtime.library import ops
from cpu_ops._testing import reference
from cpu_ops._testing.samples import PagedBatch


def _options(heads: int) -> list[dict[str, Any]]:
    return [
        {},
        {"sliding_window": 50, "softcap": 3.0},
        {"causal": False, "alibi_slopes": torch.rand(heads) / 50, "sinks": torch.randn(heads)},
    ]


def kv_cache_writes(dtype: torch.dtype) -> Iterator[float]:
    """Writes a few tokens at a time, in random order, as decode steps do. Attention then reads them back."""
    for float8 in (None, *FLOAT8_DTYPES):
        batch = PagedBatch([(45, 45)], 2, 2, 72, dtype, 32, float8)
        key, value, slots = batch.keys[0], batch.values[0], batch.slots[0]
        value[7] *= 1000  # This saturates in a float8 cache.
        batch.cache.fill_(torch.nan)
        for tokens in torch.randperm(len(slots)).split(4):
            cpu_ops.write_kv_cache(key[tokens], value[tokens], batch.cache, slots[tokens], **batch.scales)
        cpu_ops.write_kv_cache(
            -key, -value, batch.cache, torch.full_like(slots, -1), **batch.scales
        )  # All are padding.
        yield batch.expected().error(batch.run())
        yield batch.expected(sliding_window=1).error(batch.run(sliding_window=1))  # Each token gets its own value.


def rotary_writes(dtype: torch.dtype) -> Iterator[float]:
    """The keys are some of the queries, so the rotated queries also say what the cache must hold."""
    for width, norm in ((36, None), (72, torch.randn(72, dtype=dtype))):
        query, value = torch.randn(45, 5, 72, dtype=dtype), torch.randn(45, 2, 72, dtype=dtype)
        cos, sin, slots = torch.randn(45, width), torch.randn(45, width), torch.randperm(64)[:45]
        cache, expected = (cpu_ops.allocate_kv_cache(2, 32, 2, 72, dtype).zero_() for _ in range(2))
        rotated = ops._rotary_write.default(query, query[:, :2], value, cache, slots, cos, sin, norm, norm, 1e-5, 16)
        yield reference.rotary(query, cos, sin, norm, 1e-5).error(rotated)
        cpu_ops.write_kv_cache(rotated[:, :2], value, expected, slots)
        yield reference.exact_error(cache, expected)


def paged(dtype: torch.dtype) -> Iterator[float]:
    for head_size, options in zip((128, 64, 40), _options(6), strict=True):
        batch = PagedBatch([(1, 1300), (37, 37), (9, 200)], 6, 2, head_size, dtype, block_size=32)
        yield batch.expected(**options).error(batch.run(**options))
    # In decode, the GQA ratio is the microkernel's height, and a long context is split between tasks.
    for gqa_ratio in range(1, 9):
        batch = PagedBatch([(1, 5000 if gqa_ratio == 4 else 150)], gqa_ratio, 1, 64, dtype, block_size=128)
        yield batch.expected().error(batch.run())
    for float8 in FLOAT8_DTYPES:
        batch = PagedBatch([(1, 300), (37, 37)], 6, 2, 72, dtype, 32, float8)
        yield batch.expected().error(batch.run())


def paged_on_another_provider(dtype: torch.dtype) -> Iterator[float]:
    """Triton has no float8 cache, and the batch is small because its interpreter is slow."""
    for options in _options(2):
        batch = PagedBatch([(1, 100), (19, 19)], 2, 1, 40, dtype)
        yield batch.expected(**options).error(batch.run(**options))


def dense(dtype: torch.dtype) -> Iterator[float]:
    query, key, value = (torch.randn(2, heads, 150, 64, dtype=dtype) for heads in (4, 2, 2))
    for mask in (None, torch.rand(150, 150) > 0.3, torch.randn(2, 1, 150, 150, dtype=dtype)):
        options: dict[str, Any] = {"is_causal": mask is None, "enable_gqa": True}
        expected = reference.attention(query, key, value, mask, **options)
        yield expected.error(cpu_ops.attention(query, key, value, mask, **options))
    decode = query[:, :2, :1], key, value
    yield reference.attention(*decode).error(cpu_ops.attention(*decode))
