"""Random operands, shared by the tests, `cpu-ops check` and `cpu-ops bench`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpu_ops._ops.attention import allocate_kv_cache, paged_attention, write_kv_cache
from cpu_ops._testing import reference
from cpu_ops._weights.formats.blocks import block_of


class PagedBatch:
    """A random batch for `paged_attention`, with one request for each (queries, context) pair in `lengths`.

    Its blocks are scattered over the cache. Unused slots hold NaN, so a kernel that reads one spoils its result.
    """

    def __init__(
        self,
        lengths: Sequence[tuple[int, int]],
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        block_size: int = 16,
        float8: torch.dtype | None = None,
    ) -> None:
        self.scales: dict[str, Any] = {} if float8 is None else {"k_scale": 0.03, "v_scale": 0.05}
        self.queries = [torch.randn(queries, heads, head_size, dtype=dtype) for queries, _ in lengths]
        self.keys = [torch.randn(context, kv_heads, head_size, dtype=dtype) for _, context in lengths]
        self.values = [torch.randn_like(key) for key in self.keys]

        counts = [-(-context // block_size) for _, context in lengths]
        self.cache = allocate_kv_cache(sum(counts) + 1, block_size, kv_heads, head_size, float8 or dtype).fill_(
            torch.nan
        )
        self.block_table = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
        self.slots = []
        for row, blocks in enumerate(torch.randperm(sum(counts) + 1)[1:].split(counts)):
            self.block_table[row, : len(blocks)] = blocks
            self.slots.append((blocks[:, None] * block_size + torch.arange(block_size)).flatten()[: lengths[row][1]])
        self.write()

        self.query = torch.cat(self.queries)
        starts = itertools.accumulate((queries for queries, _ in lengths), initial=0)
        self.query_start_loc = torch.tensor(list(starts), dtype=torch.int32)
        self.seq_lens = torch.tensor([context for _, context in lengths], dtype=torch.int32)

    def write(self) -> None:
        for key, value, slots in zip(self.keys, self.values, self.slots, strict=True):
            write_kv_cache(key, value, self.cache, slots, **self.scales)

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.query, self.cache, self.block_table, self.query_start_loc, self.seq_lens

    def run(self, **options: Any) -> Tensor:
        options |= self.scales
        return paged_attention(*self.arguments(), **options)

    def expected(self, **options: Any) -> reference.Expected:
        keys, values = self._stored(self.keys, "k_scale"), self._stored(self.values, "v_scale")
        return reference.paged_attention(self.queries, keys, values, **options)

    def _stored(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        """The values that the cache holds for `tensors`, after any rounding to float8."""
        if not self.scales:
            return tensors
        scale, limit = torch.tensor(self.scales[name]), torch.finfo(self.cache.dtype).max
        return [(x.float() / scale).clamp(-limit, limit).to(self.cache.dtype).double() * scale for x in tensors]


def compressible_weight(n: int, k: int) -> Tensor:
    """A bfloat16 weight with values like a trained one's, and a few outliers that compression must store apart.

    It compresses only if padding adds little: n should be close to a multiple of 64, and k in the hundreds or more.
    """
    weight = torch.randn(n, k) * 0.02
    outliers = torch.tensor([3.0, -20.0, 1e-12, -1e-20]).repeat(4)
    weight.view(-1)[torch.randperm(n * k)[: len(outliers)]] = outliers
    return weight.bfloat16()


# The arguments of `pack_quantized` that make each format.
FORMATS: dict[str, dict[str, Any]] = {
    "W8A8": {"bits": 8, "activations": "int8"},
    "W8A16": {"bits": 8},
    "W4A16": {"bits": 4, "block": (1, 128)},
    "W4A8": {"bits": 4, "block": (1, 128), "activations": "int8"},
    "FP8": {"bits": 8, "block": (128, 128), "float8": True},
}


def quantized_weight(
    n: int,
    k: int,
    *,
    bits: int,
    block: tuple[int, int] | None = None,
    float8: bool = False,
    zero_points: bool = False,
    scale_dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> dict[str, Any]:
    """Random arguments for `pack_quantized`, for a weight [N, K] whose values span their whole range."""
    height, width = block or (1, max(k, 1))
    shape, limit = (-(-n // height), -(-k // width)), 1 << (bits - 1)
    values = torch.randint(-limit, limit, (n, k), dtype=torch.int8)
    if float8:
        values = values.where(values & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)  # 0x7F and 0xFF are NaN.
    return {
        "values": values,
        "scales": ((torch.rand(shape) + 0.5) / (4 * limit)).to(scale_dtype),
        "zero_points": torch.randint(-limit, limit, shape, dtype=torch.int8) if zero_points else None,
        "bits": bits,
        "block": block,
        **options,
    }


# GGUF's types, each with the offsets of the float16 scales in one of its blocks.
GGUF_TYPES = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q8_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    **dict.fromkeys(("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    "IQ1_M": (),
    "MXFP4": (),
    "NVFP4": (),
}

# For our own types: bounds on the relative errors of a normally distributed weight and x, once they are rounded.
ROUNDING_ERRORS = {
    "INT12": (0.00045, 0.0001),
    "ROT8": (0.007, 0.0075),
    "ROT6": (0.018, 0.006),
    "ROT5": (0.038, 0.0075),
    "ROT4": (0.074, 0.0075),
}


def gguf_blocks(n: int, k: int, type_name: str) -> Tensor:
    """Random bytes for `pack_gguf`, with scales of a sensible size. K is rounded up to whole blocks."""
    weights, size = block_of(type_name)
    blocks = torch.randint(256, (n, -(-k // weights), size), dtype=torch.uint8)
    for at in GGUF_TYPES[type_name]:
        scales = (torch.rand(*blocks.shape[:2], 1) - 0.5) / (128 if weights == 32 else 4096)
        blocks[..., at : at + 2] = scales.half().view(torch.uint8)
    if type_name == "IQ1_M":  # The top nibble of the last byte is that of the scale.
        blocks[..., -1] = blocks[..., -1] & 0x8F | 0x10
    if type_name == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 4 + 120
    if type_name == "NVFP4":
        blocks[..., :4] %= 40
    return blocks.flatten(1)
