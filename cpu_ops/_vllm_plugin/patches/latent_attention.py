"""Hands the work of vLLM's MLAAttention layers to LatentAttentionImpl, where that is their `impl`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.attention.latent import LatentAttentionImpl
from cpu_ops._vllm_plugin.patches.mechanism import Patch, Target

_LAYER = "vllm.model_executor.layers.attention.mla_attention:MLAAttention"


def _forward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(self.impl, LatentAttentionImpl):
            return self.impl.forward(self, q, kv_c_normed, k_pe)
        return stock(self, q, kv_c_normed, k_pe, *args, **kwargs)

    return forward


def _pack(stock: Callable[..., None]) -> Callable[..., None]:
    def process_weights_after_loading(self: Any, *args: Any) -> None:
        if isinstance(self.impl, LatentAttentionImpl):
            self.impl.pack_weights(self)
        else:
            stock(self, *args)

    return process_weights_after_loading


def _keep_head_axis(stock: Callable[..., None]) -> Callable[..., None]:
    def bind_kv_cache(self: Any, kv_cache: Tensor) -> None:
        stock(self, kv_cache)
        if isinstance(self.impl, LatentAttentionImpl):
            self.kv_cache = kv_cache  # KV connectors take it for ordinary attention's, as they do its metadata.

    return bind_kv_cache


PATCH = Patch(
    reason="MLAAttention runs prefill and decode in different forms, multiplies by kv_b_proj with torch, and reads a "
    "quantised kv_b_proj after we have packed it. It is not a pluggable layer, and several classes build it.",
    way_out="MLAAttention is a PluggableLayer.",
    targets=[
        Target(
            f"{_LAYER}.forward", "self, q, kv_c_normed, k_pe, output_shape, q_dcp_replicated, mqa_q_prepared", _forward
        ),
        Target(f"{_LAYER}.process_weights_after_loading", "self", _pack),
        Target(f"{_LAYER}.bind_kv_cache", "self, kv_cache", _keep_head_axis),
    ],
)
