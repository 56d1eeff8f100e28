"""Checks of the ops of latent attention."""

from collections.abc import Iterator

import torch

from cpu_ops._ops.latent import per_head_linear
from cpu_ops._ops.moe import pack_experts
from cpu_ops._testing import reference
from cpu_ops._testing.latent import LatentBatch


def attention(dtype: torch.dtype) -> Iterator[float]:
    for batch in (
        LatentBatch([(1, 600), (3, 3)], 16, 512, 64, dtype, block_size=128),
        LatentBatch([(21, 150), (1, 1), (1, 33)], 3, 37, 6, dtype),
    ):
        yield batch.expected().error(batch.run())

    x, weights = torch.randn(9, 3, 70, dtype=dtype), torch.randn(3, 37, 70, dtype=dtype)
    out = per_head_linear(x, pack_experts(weights), 37)
    for head, weight in enumerate(weights):
        yield reference.linear(x[:, head], weight).error(out[:, head])
