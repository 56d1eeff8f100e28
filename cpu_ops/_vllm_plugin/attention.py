"""The attention back end, which puts our two ops straight into the compiled graph.

vLLM traces the model once, before any cache or batch exists, and drops Dynamo's guards. So each layer holds
stand-ins with dynamic sizes while it is traced, and the builder swaps in the real tensors before every step.
The compiled code fetches them afresh on each call.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

import cpu_ops
from cpu_ops._attention import BLOCK_MULTIPLE, MAX_HEAD_SIZE
from cpu_ops._library import FLOAT_DTYPES

_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass
class Step:
    """One step's batch, for the layers that share a block table."""

    slot_mapping: Tensor
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor


def _dynamic(tensor: Tensor, *axes: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
    return tensor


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
        dtype = _FLOAT8.get(kv_cache_dtype, dtype)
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

        # Requests with no tokens. Dynamo would take a size of 0 or 1 for a constant, and would merge tensors
        # that layers share, though those layers may turn out to have different block tables.
        self.cache = _dynamic(cpu_ops.allocate_kv_cache(2, BLOCK_MULTIPLE, num_kv_heads, head_size, dtype), 0, 2)
        self.step = Step(
            slot_mapping=_dynamic(torch.full((config.scheduler_config.max_num_batched_tokens + 1,), -1), 0),
            block_table=_dynamic(torch.zeros(2, 2, dtype=torch.int32), 0, 1),
            query_start_loc=_dynamic(torch.zeros(3, dtype=torch.int32), 0),
            seq_lens=_dynamic(torch.zeros(2, dtype=torch.int32), 0),
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = self.step
        scales = (
            {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float} if self.kv_cache_dtype in _FLOAT8 else {}
        )
        if self.writes_cache:
            cpu_ops.write_kv_cache(key, value, self.cache, step.slot_mapping[: key.shape[0]], **scales)
        result = cpu_ops.paged_attention(
            query,
            self.cache,
            step.block_table,
            step.query_start_loc,
            step.seq_lens,
            scale=self.scale,
            sliding_window=self.sliding_window,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            **scales,
        )
        return output.copy_(result)


class Builder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("cpu-ops serves decoder layers with causal attention only")
        step = Step(batch.slot_mapping, batch.block_table_tensor, batch.query_start_loc, batch.seq_lens)
        for layer in self._layers:
            impl, cache = layer.impl, layer.kv_cache
            # vLLM holds float8 as bytes.
            impl.cache, impl.step = cache if cache.dtype == impl.cache.dtype else cache.view(impl.cache.dtype), step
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
