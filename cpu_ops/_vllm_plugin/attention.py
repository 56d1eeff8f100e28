"""The attention back end, which puts our two ops straight into the compiled graph.

vLLM traces the model once, before any cache or batch exists, and drops Dynamo's guards. So each layer holds
stand-ins with dynamic sizes while it is traced, and the builder swaps in the real tensors before every step.
The compiled code fetches them afresh on each call.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

import cpu_ops
from cpu_ops._ops.attention import BLOCK_MULTIPLE, MAX_HEAD_SIZE
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin import steps

_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_ENCODERS = ("encoder", "encoder_only")
_SCRATCH_BLOCK = 64


def for_encoders(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, enable_gqa: bool = False
) -> Tensor | None:
    """Over [batch, tokens, heads, head_size]. None if our op does not take the heads."""
    if v.shape[-1] != q.shape[-1] or q.shape[-1] > MAX_HEAD_SIZE:
        return None
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return cpu_ops.attention(*heads_first, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)


class Impl(AttentionImpl):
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
        dtype = config.model_config.dtype
        if kv_cache_dtype not in ("auto", *_FLOAT8) and getattr(torch, kv_cache_dtype, None) != dtype:
            valid = ", ".join(["auto", *_FLOAT8])
            raise ValueError(f"--kv-cache-dtype is {kv_cache_dtype}, but cpu-ops takes {valid} or the model's {dtype}")
        if not Backend.supports_head_size(head_size):
            raise ValueError(f"the head size is {head_size}, but cpu-ops takes at most {MAX_HEAD_SIZE}")
        kv_cache_dtype = "auto" if attn_type in _ENCODERS else kv_cache_dtype
        dtype = _FLOAT8.get(kv_cache_dtype, dtype)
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
        self.cache = steps.dynamic(cpu_ops.allocate_kv_cache(2, BLOCK_MULTIPLE, num_kv_heads, head_size, dtype), 0, 2)
        self.step = steps.stand_in(config.scheduler_config.max_num_batched_tokens + 1)
        self.sharers = 1  # Of that step, in the graph.
        # Gemma 4 keeps the order in its layers that have no window.
        in_windows_only = getattr(config.model_config.hf_text_config, "use_bidirectional_attention", None) == "vision"
        unordered = config.model_config.is_mm_prefix_lm and (sliding_window or not in_windows_only)
        self.images = steps.stand_in(2, slot=0) if unordered and attn_type == "decoder" else None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: steps.Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        scales = (
            {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float} if self.kv_cache_dtype in _FLOAT8 else {}
        )

        def attend(queries: Tensor, step: steps.Step, causal: bool) -> Tensor:
            return cpu_ops.paged_attention(
                queries,
                self.cache,
                step.block_table,
                step.query_start_loc,
                step.seq_lens,
                scale=self.scale,
                causal=causal,
                sliding_window=self.sliding_window,
                softcap=self.softcap,
                alibi_slopes=self.alibi_slopes,
                sinks=self.sinks,
                **scales,
            )

        # Cross-attention has keys only in a request's first step.
        if self.writes_cache and key is not None and value is not None:
            cpu_ops.write_kv_cache(key, value, self.cache, self.step.slot_mapping[: key.shape[0]], **scales)
        output.copy_(attend(query, self.step, self.attn_type == "decoder"))
        if self.images:
            rows = self.images.slot_mapping
            output[rows] = attend(query[rows], self.images, False)
        return output


def share_one_step(config: VllmConfig) -> None:
    """If all layers are sure to have one block table, the graph fetches one step's tensors, and not each layer's."""
    if config.parallel_config.pipeline_parallel_size > 1 or config.speculative_config:
        return  # Layers that are out of sight may split ours into groups.
    known = config.compilation_config.static_forward_context.values()
    layers = [layer for layer in known if isinstance(layer, AttentionLayerBase)]
    if not all(type(layer) is Attention and isinstance(layer.impl, Impl) for layer in layers):
        return
    impls = [layer.impl for layer in layers]
    kinds = {(x.attn_type, x.num_heads, x.sliding_window, x.writes_cache, x.cache.shape, x.cache.dtype) for x in impls}
    if len(kinds) == 1 and impls[0].attn_type == "decoder":
        for impl in impls:
            impl.step, impl.sharers = impls[0].step, len(impls)


class Builder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._impls: list[Impl] = [layer.impl for layer in self._layers]
        self._scratch = self._first_cache = self._impls[0].cache
        self._has_images = any(impl.images for impl in self._impls)
        if self._impls[0].sharers > len(self._impls):
            raise RuntimeError("vLLM gave equal attention layers different block tables, which cpu-ops did not expect")

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> steps.Step:
        batch, first = common_attn_metadata, self._impls[0]
        if first.attn_type in _ENCODERS:
            return self._build_for_encoder(batch)
        if first.attn_type == "decoder" and batch.causal is not True:
            raise ValueError("cpu-ops serves decoder layers with causal attention only")
        step = steps.Step(batch.slot_mapping, batch.block_table_tensor, batch.query_start_loc, batch.seq_lens)
        images = steps.of_images(step, batch.mm_req_doc_ranges or {}) if self._has_images else None
        if self._first_cache is not self._layers[0].kv_cache:
            self._first_cache = self._layers[0].kv_cache
            for layer in self._layers:
                layer.impl.cache = layer.kv_cache.view(layer.impl.cache.dtype)  # vLLM holds float8 as bytes.
        for impl in self._impls:
            impl.step, impl.images = step, impl.images and images
        return step

    def _build_for_encoder(self, batch: CommonAttentionMetadata) -> steps.Step:
        """vLLM keeps no cache for an encoder, so its layers take turns with one of ours."""
        step, blocks = steps.packed(batch.query_start_loc[: batch.num_reqs + 1], _SCRATCH_BLOCK)
        count, heads, block_size, width = self._scratch.shape
        if count < blocks or block_size != _SCRATCH_BLOCK:
            self._scratch = cpu_ops.allocate_kv_cache(
                2 * blocks, _SCRATCH_BLOCK, heads, width // 2, self._scratch.dtype
            )
        for impl in self._impls:
            impl.cache, impl.step = self._scratch, step
        return step


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 1 <= head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False
