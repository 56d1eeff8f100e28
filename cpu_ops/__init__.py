"""Attention and linear operations for LLM inference on CPUs."""

from cpu_ops._explain import explain
from cpu_ops._ops.attention import allocate_kv_cache, attention, paged_attention, write_kv_cache
from cpu_ops._ops.linear import linear
from cpu_ops._ops.pack import pack_gguf, pack_quantized, pack_weight
from cpu_ops._optimize import optimize
from cpu_ops._prepack import prepack
from cpu_ops._runtime.library import active_isa, available_isas
from cpu_ops._weights.packed_weight import PackedWeight

__version__ = "0.2.0"

__all__ = [
    "PackedWeight",
    "active_isa",
    "allocate_kv_cache",
    "attention",
    "available_isas",
    "explain",
    "linear",
    "optimize",
    "pack_gguf",
    "pack_quantized",
    "pack_weight",
    "paged_attention",
    "prepack",
    "write_kv_cache",
]
