"""Sends the attention of image and audio encoders, which have no KV cache, to `cpu_ops.attention`.

On a CPU they call torch's SDPA, and have no attention back end. Registering a subclass of MMEncoderAttention would miss
Whisper's, because vLLM looks replacements up by the exact class name.
Way out: a platform can supply the encoders' attention function.
"""

from collections.abc import Callable

from torch import Tensor

import cpu_ops
from cpu_ops._ops.attention import MAX_HEAD_SIZE
from cpu_ops._vllm_plugin.patches.mechanism import Patch


def _prefer_ours(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, enable_gqa: bool = False) -> Tensor:
        """The tensors are [batch, tokens, heads, head_size]."""
        if not v.shape[-1] == q.shape[-1] <= MAX_HEAD_SIZE:
            return stock(q, k, v, scale, enable_gqa)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return cpu_ops.attention(*heads_first, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)

    return apply_sdpa


PATCH = Patch({"vllm.v1.attention.ops.vit_attn_wrappers:apply_sdpa": _prefer_ours})
