"""Attention for image and audio encoders, which have no KV cache. Tensors are [batch, tokens, heads, head_size]."""

from torch import Tensor

import cpu_ops
from cpu_ops._ops.attention import MAX_HEAD_SIZE


def is_supported(q: Tensor, v: Tensor) -> bool:
    return v.shape[-1] == q.shape[-1] <= MAX_HEAD_SIZE


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, enable_gqa: bool) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return cpu_ops.attention(*heads_first, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)
