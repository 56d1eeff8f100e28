"""Sends the attention of image and audio encoders to `cpu_ops.attention`."""

from collections.abc import Callable

from torch import Tensor

from cpu_ops._vllm_plugin.attention import encoder
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target


def _prefer_ours(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, enable_gqa: bool = False) -> Tensor:
        attend = encoder.attention if encoder.is_supported(q, v) else stock
        return attend(q, k, v, scale, enable_gqa)

    return apply_sdpa


PATCH = Patch(
    reason="On a CPU these encoders call torch's SDPA, and have no attention back end. Registering a subclass of "
    "MMEncoderAttention would miss Whisper's, because vLLM looks replacements up by the exact class name.",
    way_out="A platform can supply the encoders' attention function.",
    targets=[Target("vllm.v1.attention.ops.vit_attn_wrappers:apply_sdpa", "q, k, v, scale, enable_gqa", _prefer_ours)],
)
