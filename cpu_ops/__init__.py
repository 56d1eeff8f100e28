"""Attention and linear operations for LLM inference on CPUs."""

from cpu_ops._attention import allocate_kv_cache, attention, paged_attention, write_kv_cache
from cpu_ops._library import active_isa, available_isas
from cpu_ops._linear import linear
from cpu_ops._packed_weight import PackedWeight, pack_weight
from cpu_ops._prepack import prepack
from cpu_ops._quantized import pack_quantized

__all__ = [
    "PackedWeight",
    "active_isa",
    "allocate_kv_cache",
    "attention",
    "available_isas",
    "linear",
    "pack_quantized",
    "pack_weight",
    "paged_attention",
    "prepack",
    "write_kv_cache",
]
