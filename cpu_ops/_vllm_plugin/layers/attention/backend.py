"""Tells vLLM what our attention supports. The platform asks `validate_configuration` about each layer."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout

from cpu_ops._ops.attention import BLOCK_MULTIPLE, MAX_HEAD_SIZE
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin import connectors
from cpu_ops._vllm_plugin.attention.builder import MetadataBuilder
from cpu_ops._vllm_plugin.attention.impl import PagedAttentionImpl
from cpu_ops._vllm_plugin.attention.latent import LatentAttentionImpl


class PagedAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    # An empty list accepts any. The layer checks the dtype itself, since the answer depends on the model's dtype.
    supported_kv_cache_dtypes: ClassVar[list[str]] = []

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttentionImpl]:
        return PagedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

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
        return not connectors.obstacle(get_current_vllm_config())


class LatentAttentionBackend(PagedAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16"]

    @staticmethod
    def get_impl_cls() -> Any:
        return LatentAttentionImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False
