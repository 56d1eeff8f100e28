"""Tells vLLM what our attention supports, and readies the layers that it has built for tracing."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_layout import KVCacheLayout

from cpu_ops._ops.attention import BLOCK_MULTIPLE, MAX_HEAD_SIZE
from cpu_ops._runtime.library import FLOAT_DTYPES
from cpu_ops._vllm_plugin.layers.attention import images
from cpu_ops._vllm_plugin.layers.attention.builder import MetadataBuilder
from cpu_ops._vllm_plugin.layers.attention.impl import PagedAttentionImpl
from cpu_ops._vllm_plugin.layers.attention.latent import LatentAttentionImpl
from cpu_ops._vllm_plugin.refusal import not_served


class PagedAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_DTYPES)
    # An empty list accepts any. The layer checks the dtype itself, since the answer depends on the model's dtype.
    supported_kv_cache_dtypes: ClassVar[list[Any]] = []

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
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int | MultipleOf]:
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


class LatentAttentionBackend(PagedAttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[Any]] = ["auto", "bfloat16", "float16"]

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


def attention_modules(config: VllmConfig) -> dict[str, Any]:
    """The modules that have a KV cache, by name."""
    known = config.compilation_config.static_forward_context.items()
    return {name: x for name, x in known if isinstance(x, AttentionLayerBase) and not isinstance(x, MambaBase)}


def attach(config: VllmConfig, *, may_share_step: bool) -> None:
    """`may_share_step` says that these are all the layers by which vLLM will decide its block tables."""
    modules = list(attention_modules(config).values())
    for module in modules:
        if not isinstance(impl := getattr(module, "impl", None), PagedAttentionImpl | LatentAttentionImpl):
            raise not_served(f"attention layers of the class {type(module).__name__}")
        module.cpu_ops = impl
        if isinstance(impl, PagedAttentionImpl) and impl.attn_type == "decoder" and module.use_mm_prefix:
            impl.image_passes = images.passes_for_layer(config, impl.sliding_window)

    # Layers that are alike get one block table, so the graph can fetch the step's tensors once for all of them.
    if may_share_step and not config.model_config.is_hybrid and all(type(x) is Attention for x in modules):
        impls = [module.impl for module in modules]
        kinds = {
            (x.attn_type, x.num_heads, x.sliding_window, x.writes_cache, x.cache.shape, x.cache.dtype) for x in impls
        }
        if len(kinds) == 1 and impls[0].attn_type == "decoder":
            for impl in impls:
                impl.step, impl.layers_sharing_step = impls[0].step, len(impls)
