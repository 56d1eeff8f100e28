"""A random batch for latent attention, with its float64 reference."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from cpu_ops._ops.latent import latent_attention
from cpu_ops._testing import reference


class LatentBatch:
    """One request for each (queries, context) pair in `lengths`.

    Its blocks are scattered over the cache, which holds the tokens before the queries. Other slots hold NaN.
    """

    def __init__(
        self,
        lengths: Sequence[tuple[int, int]],
        heads: int,
        value_size: int,
        rope_size: int,
        dtype: torch.dtype,
        block_size: int = 16,
    ) -> None:
        head_size = value_size + rope_size
        self.value_size, self.rope_size, self.scale = value_size, rope_size, head_size**-0.5
        self.queries = [torch.randn(queries, heads, head_size, dtype=dtype) for queries, _ in lengths]
        self.latents = [torch.randn(context, head_size, dtype=dtype) for _, context in lengths]

        counts = [-(-context // block_size) for _, context in lengths]
        self.cache = torch.full((sum(counts) + 1, block_size, head_size), torch.nan, dtype=dtype)
        self.block_table = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
        new_slots, new_latents = [], []
        for row, blocks in enumerate(torch.randperm(sum(counts) + 1)[1:].split(counts)):
            queries, context = lengths[row]
            self.block_table[row, : len(blocks)] = blocks
            slots = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()[:context]
            self.cache.flatten(0, 1)[slots[: context - queries]] = self.latents[row][: context - queries]
            new_slots.append(slots[context - queries :])
            new_latents.append(self.latents[row][context - queries :])
        self.query, self.latent, self.slot_mapping = map(torch.cat, (self.queries, new_latents, new_slots))
        starts = itertools.accumulate((queries for queries, _ in lengths), initial=0)
        self.query_start_loc = torch.tensor(list(starts), dtype=torch.int32)
        self.seq_lens = torch.tensor([context for _, context in lengths], dtype=torch.int32)

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        batch = self.slot_mapping, self.block_table, self.query_start_loc, self.seq_lens
        return self.query, self.latent, self.cache, *batch

    def run(self) -> Tensor:
        return latent_attention(*self.arguments(), rope_size=self.rope_size, scale=self.scale)

    def expected(self) -> reference.Expected:
        keys = [latent[:, None] for latent in self.latents]
        whole = reference.paged_attention(self.queries, keys, keys, scale=self.scale)
        return reference.Expected(whole.value[..., : self.value_size], whole.slack[..., : self.value_size])
