"""Hands the work of vLLM's MLAAttention layers to their `impl`.

MLAAttention runs prefill and decode in different forms, multiplies by kv_b_proj with torch, and reads a quantised
kv_b_proj after we have packed it. Several classes build it.
Way out: MLAAttention is a PluggableLayer.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value

_LAYER = "vllm.model_executor.layers.attention.mla_attention:MLAAttention"


def _forward(self: Any, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return self.impl.forward(q, kv_c_normed, k_pe)


def _keep_head_axis(stock: Callable[..., None]) -> Callable[..., None]:
    def bind_kv_cache(self: Any, kv_cache: Tensor) -> None:
        stock(self, kv_cache)
        self.kv_cache = kv_cache  # KV connectors take it for ordinary attention's, as they do its metadata.

    return bind_kv_cache


PATCH = Patch(
    {
        f"{_LAYER}.forward": with_value(_forward),
        f"{_LAYER}.process_weights_after_loading": with_value(lambda self: self.impl.pack(self)),
        f"{_LAYER}.bind_kv_cache": _keep_head_axis,
    }
)
