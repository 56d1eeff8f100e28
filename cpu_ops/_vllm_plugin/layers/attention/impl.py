"""An attention layer whose two ops, `write_kv_cache` and `paged_attention`, are nodes of the compiled graph.

vLLM traces the model once, before any KV cache or batch exists, and then drops Dynamo's guards. So while it is traced,
each layer holds placeholder tensors with dynamic sizes. The metadata builder swaps in the real tensors before every
step, and the compiled code fetches them from the layer on each call.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl

import cpu_ops
from cpu_ops._ops.attention import BLOCK_MULTIPLE
from cpu_ops._vllm_plugin import dtype_of
from cpu_ops._vllm_plugin.layers.attention import images, metadata
from cpu_ops._vllm_plugin.layers.attention.metadata import StepMetadata
from cpu_ops._vllm_plugin.layers.base import OurLayer
from cpu_ops._vllm_plugin.refusal import Refusal

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
ENCODER_TYPES = ("encoder", "encoder_only")


class PagedAttentionImpl(OurLayer, AttentionImpl[Any]):
    kind = "attention"

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        config = get_current_vllm_config()
        dtype = dtype_of(config.model_config)
        if kv_cache_dtype not in ("auto", *FP8_DTYPES) and getattr(torch, kv_cache_dtype, None) != dtype:
            valid = ", ".join(["auto", *FP8_DTYPES])
            raise Refusal(f"--kv-cache-dtype is {kv_cache_dtype}, but cpu-ops takes {valid} or the model's {dtype}")
        kv_cache_dtype = "auto" if attn_type in ENCODER_TYPES else kv_cache_dtype
        dtype = FP8_DTYPES.get(kv_cache_dtype, dtype)
        self.attn_type = attn_type
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.softcap = logits_soft_cap or None
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks
        self.writes_cache = kv_sharing_target_layer_name is None
        placeholder_cache = cpu_ops.allocate_kv_cache(2, BLOCK_MULTIPLE, num_kv_heads, head_size, dtype)
        self.cache = metadata.mark_dynamic(placeholder_cache, 0, 2)
        self.step = metadata.for_tracing(config, is_encoder=attn_type in ENCODER_TYPES)
        self.layers_sharing_step = 1
        self.image_passes: list[images.ImagePass] = []

    def bind(self, kv_cache: Tensor) -> None:
        self.cache = kv_cache.view(self.cache.dtype)  # vLLM holds float8 as bytes.

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: StepMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        scales = (
            {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}
            if self.kv_cache_dtype in FP8_DTYPES
            else {}
        )

        def attend(queries: Tensor, step: StepMetadata, causal: bool, window: int | None) -> Tensor:
            return cpu_ops.paged_attention(
                queries,
                self.cache,
                step.block_table,
                step.noted_starts(queries.shape[0]),
                step.seq_lens,
                scale=self.scale,
                causal=causal,
                sliding_window=window,
                softcap=self.softcap,
                alibi_slopes=self.alibi_slopes,
                sinks=None if self.sinks is None else self.sinks.float(),  # An op that copies is not recorded.
                **scales,
            )

        # Cross-attention has keys only in a request's first step.
        if self.writes_cache and key is not None and value is not None:
            cpu_ops.write_kv_cache(key, value, self.cache, self.step.slot_mapping[: key.shape[0]], **scales)
        output.copy_(attend(query, self.step, self.attn_type == "decoder", self.sliding_window))
        for image_pass in self.image_passes:
            rows = image_pass.step.slot_mapping
            output[rows] = attend(query[rows], image_pass.step, False, image_pass.window)
        return output
