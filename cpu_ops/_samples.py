"""Random batches for paged attention, which `cpu-ops check`, `cpu-ops bench` and the tests share."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cpu_ops import _reference
from cpu_ops._attention import allocate_kv_cache, paged_attention, write_kv_cache


class PagedBatch:
    """Requests of (queries, context) lengths, in scattered blocks of a cache whose unused slots hold NaN."""

    def __init__(
        self,
        lengths: Sequence[tuple[int, int]],
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        block_size: int = 16,
    ) -> None:
        self.queries = [torch.randn(queries, heads, head_size, dtype=dtype) for queries, _ in lengths]
        self.keys = [torch.randn(context, kv_heads, head_size, dtype=dtype) for _, context in lengths]
        self.values = [torch.randn_like(key) for key in self.keys]

        counts = [-(-context // block_size) for _, context in lengths]
        self.cache = allocate_kv_cache(sum(counts) + 1, block_size, kv_heads, head_size, dtype).fill_(torch.nan)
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
            write_kv_cache(key, value, self.cache, slots)

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.query, self.cache, self.block_table, self.query_start_loc, self.seq_lens

    def run(self, **options: Any) -> Tensor:
        return paged_attention(*self.arguments(), **options)

    def expected(self, **options: Any) -> _reference.Expected:
        return _reference.paged_attention(self.queries, self.keys, self.values, **options)
